"""The engine, which takes gradients from any framework through a step."""

from .engine import Engine
from .outcome import Outcome
from .runtime import Runtime
from .step import Step

__all__ = ["Engine", "Outcome", "Runtime", "Step"]
