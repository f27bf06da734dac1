"""What Horovod's front ends for PyTorch and TensorFlow share."""
