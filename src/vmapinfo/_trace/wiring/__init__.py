"""Records what a layer's own forward does: its calls of layers and of torch's functions."""
