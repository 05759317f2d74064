import os
import subprocess

import pytest
import typer

from harness import SPOOLCTL
from spooler.cli.commands import app
from spooler.cli.status import needs_no_parser

THROUGH_TYPER = "--"  # changes nothing, but only typer reads it


def outcome(spool, *words, stdout=subprocess.PIPE):
    done = subprocess.run([SPOOLCTL, "status", *words], env=spool.env, stdout=stdout, stderr=subprocess.PIPE)
    return done.returncode, done.stdout, done.stderr


def test_typer_is_passed_over_for_each_switch_and_for_no_other_flag():
    flags = {flag: each for each in typer.main.get_command(app).commands["status"].params for flag in each.opts}
    del flags["jobs"]
    assert {flag for flag in flags if needs_no_parser([flag])} == {flag for flag in flags if flags[flag].is_flag}
    assert not any(needs_no_parser([word]) for word in ("--help", "-h", "--jso", "--json=1", "-", THROUGH_TYPER))


@pytest.mark.parametrize("words", [[], ["--mine", "--json", "1"]])
def test_status_loads_no_drawing_or_parsing_library(spool, words):
    spool.submit("--hold", "--", "true")
    imports = spool.ctl("status", *words, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert {"spooler", "typer", "rich"} & {line.split()[-1] for line in imports.splitlines()} == {"spooler"}


def test_status_is_the_same_with_and_without_typer(spool):
    spool.final(spool.submit("--name", "café", "--", "false"))
    spool.submit("--hold", "--array", "0-3", "--", "true")
    lines = ["", "--all --json --json", "--mine", "2.1 --json café", "1 2", "--disk 1", "--users --mine", "\udcff"]
    found = [outcome(spool, *line.split()) for line in lines]
    assert found == [outcome(spool, *line.split(), THROUGH_TYPER) for line in lines]
    assert [code for code, _, _ in found] == [0, 0, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("jobs", [["1"], ["1"] * 100], ids=["short", "long"])
def test_closed_pipe_ends_status_quietly_with_and_without_typer(spool, jobs):
    spool.submit("--hold", "--", "true")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        code, _, said = found = outcome(spool, *jobs, stdout=pipe)
        assert found == outcome(spool, *jobs, THROUGH_TYPER, stdout=pipe)
    assert code and not said
