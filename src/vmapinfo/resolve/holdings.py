from vmapinfo.compat.modules import is_layer

__all__ = ["is_layer"]
