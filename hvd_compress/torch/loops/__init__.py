"""Follows a training loop, to tell the core what became of each mean."""
