"""What the card can hold. Importing this does not import torch."""

__all__: list[str] = []
