"""Moves bytes among ranks. Each group of a framework has a file that alone imports it."""
