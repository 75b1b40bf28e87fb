"""Hooks on gradients and on module calls, for plain and for prepared models."""

from overbrim.hooks.gradients import on_gradient
from overbrim.hooks.handle import Handle
from overbrim.hooks.modules import ModuleCall, on_modules

__all__ = ["Handle", "ModuleCall", "on_gradient", "on_modules"]
