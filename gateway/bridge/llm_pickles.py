"""The former home of `Outline`."""

from gateway.ray_compat.pickle_outline import Outline

__all__ = ["Outline"]
