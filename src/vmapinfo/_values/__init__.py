"""Reads the values of weights in bounded memory, from live tensors and from files alike."""
