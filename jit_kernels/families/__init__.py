"""The kernels that we ship, one folder a family."""

__all__: list[str] = []

NAMES = ("window",)
