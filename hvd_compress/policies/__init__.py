"""What is decided about training, apart from how bytes are coded and sent."""
