import os

# Triton reads this when it is imported. Launched ranks inherit it.
if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
    os.environ["TRITON_INTERPRET"] = "1"
