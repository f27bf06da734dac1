"""The options that users type: their checks, their defaults, and configs by name."""
