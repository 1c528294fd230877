"""Readers of other programs' files. None imports torch."""

__all__: list[str] = []
