"""Running notebooks, and comparing the results."""

from pathlib import Path

import click

from workbench.errors import CheckError, InputError

__all__: list[str] = []


@click.command()
@click.argument("topics", nargs=-1, metavar="[TOPIC]...")
@click.option(
    "-p",
    "--parameter",
    "parameters",
    type=(str, str),
    multiple=True,
    metavar="NAME VALUE",
    help="Set a parameter in every topic that has it.",
)
@click.option("--out", default="report", show_default=True, metavar="DIR", help="Folder of the report.")
@click.option("--timeout", default=1800.0, show_default=True, metavar="SECONDS", help="Time for each topic.")
def report(topics: tuple[str, ...], parameters: tuple[tuple[str, str], ...], out: str, timeout: float) -> None:
    """Run notebooks and write a report that reads offline.

    A TOPIC is the name of one of the workbench's notebooks, or the path to an .ipynb of your own.
    With none, all of the workbench's run.
    """
    from workbench.reports.run import write_report

    folder = Path(out).expanduser()
    outcomes = write_report(topics, dict(parameters), folder, timeout)
    for results in outcomes:
        click.echo(f"{results.topic}: {results.status}" + (f". {results.reason}" if results.reason else ""))
    click.echo(f"Report: {folder / 'index.html'}")
    if failed := [results.topic for results in outcomes if results.status == "failed"]:
        raise CheckError(", ".join(failed))


@click.command()
def compare() -> None:
    """Say what differs between two reports."""
    raise InputError("compare is not written yet.")
