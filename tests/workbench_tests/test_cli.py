import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from workbench.cli import main
from workbench.errors import CheckError, InputError


def test_help_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "workbench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "report" in done.stdout
    assert "click" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("no such size"), 2, "Error: no such size\n"),
        (CheckError("3 ulps off"), 1, "Failed: 3 ulps off\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
    ],
)
def test_a_bad_end_is_one_message_and_a_status(monkeypatch, error, status, message):
    def fail():
        raise error

    monkeypatch.setitem(main.commands, "fail", click.Command("fail", callback=fail))
    done = CliRunner().invoke(main, ["fail"])
    assert (done.exit_code, done.stdout, done.stderr) == (status, "", message)
