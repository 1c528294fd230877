"""A notebook over a grid of parameters."""

import click

from workbench.errors import InputError

__all__: list[str] = []


@click.command()
def sweep() -> None:
    """Run a notebook over a grid of parameters."""
    raise InputError("sweep is not written yet.")
