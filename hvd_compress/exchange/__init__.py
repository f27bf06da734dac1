"""The engine, which takes gradients from any framework through a step."""

from .exchange import Engine
from .outcome import Outcome
from .runtime import Runtime
from .work import Step

__all__ = ["Engine", "Outcome", "Runtime", "Step"]
