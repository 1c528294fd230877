"""The two ways in which a command ends badly."""

__all__ = ["CheckError", "InputError"]


class InputError(ValueError):
    """What the user gave cannot be used. The command line prints the message and exits with 2."""


class CheckError(AssertionError):
    """A result is wrong. The command line prints the message and exits with 1."""
