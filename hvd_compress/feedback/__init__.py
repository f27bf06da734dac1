"""Momentum, error feedback and weight decay, around any codec."""

from .channel import Channel, TensorSpec
from .pairing import OptimizerTraits, advice, refuse_doubling

__all__ = ["Channel", "OptimizerTraits", "TensorSpec", "advice", "refuse_doubling"]
