"""What ``vmapinfo.torchinfo`` puts in the place of torchinfo's internals."""
