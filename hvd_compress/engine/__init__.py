"""The engine, which takes gradients from any framework through a step."""

from .engine import Engine
from .runtime import Runtime
from .step import Outcome, Step

__all__ = ["Engine", "Outcome", "Runtime", "Step"]
