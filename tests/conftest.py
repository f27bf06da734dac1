import os

# Each launched rank would otherwise compile the frameworks again, which takes many seconds.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Triton reads this when it is imported. Launched ranks inherit it.
if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
    os.environ["TRITON_INTERPRET"] = "1"
