"""The front end for FSDP2. Older releases of PyTorch lack what it imports."""
