"""Timing, ceilings, accuracy and the machine's description."""

__all__: list[str] = []
