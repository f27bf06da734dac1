"""Buckets of gradients and their way between ranks, for any framework."""

from .engine import Engine
from .runtime import Runtime
from .transport import Collective, Solo, Transport

__all__ = ["Collective", "Engine", "Runtime", "Solo", "Transport"]
