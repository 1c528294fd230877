"""The command line: parse, call, print. Commands import what they need, so that `--help` is instant."""

import dataclasses
import json
import signal
from pathlib import Path
from typing import Any

import click

from jit_kernels import BackendError
from workbench.errors import CheckError, InputError

__all__ = ["main"]

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")


class _Commands(click.Group):
    """Ends a command that went badly with one message and its exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        # Told to terminate, a command cleans up as it does after Ctrl-C.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except InputError as error:
            message, status = f"Error: {error}", 2
        except CheckError as error:
            message, status = f"Failed: {error}", 1
        except KeyboardInterrupt:
            message, status = "Interrupted.", 130
        finally:
            signal.signal(signal.SIGTERM, previous)
        click.echo(message, err=True)
        raise click.exceptions.Exit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Write a GPU kernel, check it, measure it against the card's limit, and publish the report."""


@main.command()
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


@main.command()
@click.option("--selftest", is_flag=True, help="Run every kernel, and print a summary fit for a bug report.")
@_json_option
def doctor(selftest: bool, as_json: bool) -> None:
    """Show devices, compilers and the cache, and how to mend what is missing."""
    if selftest:
        from workbench.selftest import run_selftest

        result = run_selftest()
        click.echo(_json(selftest=result) if as_json else result)
        if result.failed:
            raise CheckError(", ".join(result.failed))
    else:
        from workbench.doctor import diagnose

        diagnosis = diagnose()
        click.echo(_json(diagnosis=diagnosis) if as_json else diagnosis)


@main.command()
@click.argument("source")
@click.option("-t", "--target", "targets", multiple=True, help="Such as sm_90 or gfx942. Default: eight common ones.")
@click.option("-i", "--instance", "instances", multiple=True, help='Of a template, such as "scale<float, 4>".')
@_json_option
def resources(source: str, targets: tuple[str, ...], instances: tuple[str, ...], as_json: bool) -> None:
    """Show registers, shared memory, spills and load widths for each kernel and target. No GPU is needed.

    SOURCE is a CUDA or HIP file, or the name of one of our families.
    """
    from workbench.measure.resources import resources

    try:
        result = resources(source, targets, instances=instances)
    except (BackendError, ValueError) as error:
        raise InputError(str(error)) from None
    click.echo(_json(resources=result) if as_json else result)


@main.command()
@click.argument("families", nargs=-1, metavar="[FAMILY]...")
@_json_option
def bench(families: tuple[str, ...], as_json: bool) -> None:
    """Time our kernels beside their peers and the ceiling. With no FAMILY, all of them."""
    from workbench import suites
    from workbench.measure.machine import describe

    if as_json:
        click.echo(_json(machine=describe(), benchmarks=list(suites.run(families))))
    else:
        for benchmark in suites.run(families):
            click.echo(f"{benchmark}\n")


@main.command()
@click.argument("file")
@click.option("--card", help="Whose roofs to use, such as h100; or here, to measure them.  [default: the file's]")
@click.option("--by", default="op", show_default=True, help="A row for each op, module or shape.")
@click.option("--without", multiple=True, metavar="RULE", help="Turn a rule off, to see what it saves.")
@click.option("--top", default=20, show_default=True, help="Rows to print.")
@click.option("--plot", metavar="PNG", help="Draw the roofline into this file.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV in place of tables.")
@_json_option
def roofline(
    file: str,
    card: str | None,
    by: str,
    without: tuple[str, ...],
    top: int,
    plot: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show which ops are bound by memory, and how far each is from the card's limit.

    FILE is a PyTorch profiler trace, a llama.cpp roofline report, or facts saved by wb.traffic.
    """
    from workbench import traffic

    if as_csv and as_json:
        raise InputError("choose one of --csv and --json.")
    found = traffic.read(file).by(by).without(*without).top(top)
    found = found.against(card) if card else found
    if plot:
        from workbench.traces.document import printable
        from workbench.views.rooflines import roofline

        roofline({printable(Path(file).name): found.summary()}).save(plot)
    if as_csv:
        click.echo(found.to_csv(), nl=False)
    else:
        click.echo(_json(**found.to_dict()) if as_json else f"{found}\n\n{found.fusions()}")


@main.command()
@click.argument("file")
@click.option(
    "--at-once", type=click.IntRange(1), help="How many kernels can run together.  [default: the file's, or any]"
)
@click.option("--least", metavar="FILE", help="Write the schedule there, with the least synchronisation that is safe.")
@_json_option
def hazards(file: str, at_once: int | None, least: str | None, as_json: bool) -> None:
    """Find a schedule's races and deadlocks, and what hazard tracking costs it.

    FILE is a schedule; or a profiler trace, which shows only whether its streams overlap.
    """
    from workbench.hazards import Schedule, analyse, read

    if not isinstance(found := read(file), Schedule):
        if least or at_once:
            raise InputError(f"{file} is a trace, and --least and --at-once need a schedule.")
        click.echo(_json(**found.to_dict()) if as_json else found)
        return
    found.at_once = at_once or found.at_once
    analysis = analyse(found)
    if least:
        analysis.least_synchronised().save(least)
    click.echo(_json(**analysis.to_dict()) if as_json else analysis)
    if not analysis.safe:
        raise click.exceptions.Exit(1)


@main.group()
def plan() -> None:
    """Say whether something will fit a card, and how it should run. No GPU is needed."""


@plan.command()
@click.option("--model", help="Take the sizes of one of: flux, z-image, sdxl, vae, wan, llama. Options override them.")
@click.option("--tokens", type=int, help="Of the queries.")
@click.option("--heads", type=int)
@click.option("--dim", type=int, help="Of a head.")
@click.option("--batch", type=int)
@click.option("--keys", type=int, help="Their tokens, if not as many.")
@click.option("--kv-heads", type=int, help="For grouped queries.")
@click.option("--dtype", help="fp16, bf16 or fp32.  [default: bf16]")
@click.option("--causal/--no-causal", default=None)
@click.option("--mask", is_flag=True, default=None, help="With a mask that hides padding.")
@click.option("--train", is_flag=True, default=None, help="Price the backward too.")
@click.option("--card", metavar="SIZE", help="The card's memory, such as 8GiB.")
@click.option("--held", default="0", metavar="SIZE", help="What weights and other tensors take of it.")
@click.option("--budget", metavar="SIZE", help="[default: 1GiB, or what the card has left]")
@click.option("--no-fused", is_flag=True, help="For a card with no fused attention kernel, as many of AMD's.")
@_json_option
def attention(
    model: str | None, card: str | None, held: str, budget: str | None, no_fused: bool, as_json: bool, **given: Any
) -> None:
    """Price one call of attention: fused, by torch's math kernel, and chunked."""
    from workbench.attention.sizing import fit, sizes_from

    result = fit(sizes_from(model, given), budget=budget, card=card, held=held, fused=not no_fused)
    click.echo(_json(attention=result) if as_json else result)


@plan.command()
@click.option("--model", required=True, help="sd, sdxl, sd3, cogview4, flux, flux2, qwen-image or wan.")
@click.option("--size", required=True, metavar="PIXELS", help="Such as 1024, or 1344x768 for width and height.")
@click.option("--card", required=True, metavar="SIZE", help="The card's memory, such as 16GiB.")
@click.option("--budget", metavar="SIZE", help="What Windows allows the process.")
@click.option("--held", default="0", metavar="SIZE", help="What the process holds now, and could offload.")
@click.option("--conv", default="cudnn", show_default=True, help="cudnn for NVIDIA, or miopen for AMD.")
@click.option("--dtype", default="bf16", show_default=True, help="fp16, bf16 or fp32.")
@click.option("--encode", is_flag=True, help="In place of decode.")
@click.option("--mode", default="automatic", show_default=True, help="Of tiling: automatic, forced or off.")
@click.option("--threshold", type=float, help="A model's own share of the card to tile above, whatever the mode.")
@_json_option
def vae(as_json: bool, **given: Any) -> None:
    """Say whether a VAE's stock decode fits, at what size that flips, and how we would run it."""
    from workbench.vae.advice import advise

    result = advise(**given)
    click.echo(_json(vae=result) if as_json else result)


def _json(**content: Any) -> str:
    return json.dumps({"version": 1, **content}, indent=1, default=dataclasses.asdict)
