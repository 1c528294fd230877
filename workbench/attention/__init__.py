"""Attention under a byte budget: for one call, or for every call of a program."""

from workbench.attention.pricing import Plan, plan
from workbench.attention.routing import Guard, guard
from workbench.attention.sdpa import chunked_sdpa

__all__ = ["Guard", "Plan", "chunked_sdpa", "guard", "plan"]
