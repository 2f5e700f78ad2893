"""Finds a model's teams: in stacks, in lists, and along the axes of weights."""
