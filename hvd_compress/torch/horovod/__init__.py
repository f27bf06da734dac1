"""The front end for Horovod's PyTorch optimizer."""
