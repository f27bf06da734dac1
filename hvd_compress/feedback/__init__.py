"""Momentum, error feedback and weight decay, around any codec."""

from .channel import Channel
from .pairing import OptimizerTraits, advice, refuse_doubling
from .spec import TensorSpec, check_dtype

__all__ = ["Channel", "OptimizerTraits", "TensorSpec", "advice", "check_dtype", "refuse_doubling"]
