"""Gets ``srun`` and ``salloc`` into a job from outside, as ``spoolctl run`` and ``spoolctl exec`` do.

A new job is an interactive one with sbatch's flags and variables, whose script only runs its arguments.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from spooler.cli.interactive import joining
from spooler.cli.interactive.connection import has_terminal
from spooler.client.defaults import completed, defaults_for
from spooler.client.drops.write import commit_drop, new_drop, own_environment, with_absolute_paths
from spooler.executor import protocol
from spooler.model import durable, interactive
from spooler.model.errors import SpoolError, quote
from spooler.model.options import Options
from spooler.model.sbatch import SbatchCall
from spooler.model.script import parse_script
from spooler.model.slurm_program import has_srun_on_path, srun_words
from spooler.model.status import Status
from spooler.slurm import flags as known
from spooler.slurm.console import warn
from spooler.slurm.ids import resolve
from spooler.slurm.sbatch import with_our_ids
from spooler.slurm.spool import open_client

_SCRIPT, _TEXT = Path("slurm_script"), b'#!/bin/sh\nexec "$@"\n'
_SHELLS = frozenset({"bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"})


def run_in_new_job(flags: Mapping[str, str], command: Sequence[str]) -> int:
    """Queues a job that runs one step."""
    of_step = {name: value for name, value in flags.items() if name in known.OF_STEP or name == "ntasks"}
    of_job = {name: value for name, value in flags.items() if name not in of_step or name == "immediate"}
    if "ntasks" in flags and "overcommit" not in flags:
        of_job["ntasks"] = flags["ntasks"]
    if "pty" in flags and not has_terminal():
        warn("--pty needs a terminal on stdin, stdout and stderr; going on without one")
        del of_step["pty"]
    kind = _kind_at_terminal(command) if "pty" in of_step else protocol.PIPES
    return join_new_job({"job-name": os.path.basename(command[0])} | of_job, _step(of_step, command), kind)


def run_in_job(flags: Mapping[str, str], command: Sequence[str]) -> int:
    """Runs a step in the running job that ``--jobid`` names."""
    client = open_client()
    if not (key := resolve(client, flags["jobid"])):
        raise SpoolError(f"--jobid {quote(flags['jobid'])} is not a job's id")
    job = joining.own_job(client, str(key), "enter")
    joining.check_can_be_entered(client, job)
    of_step = {name: value for name, value in flags.items() if name != "jobid"}
    if "pty" in flags and not flags.keys() & {"ntasks", "ntasks-per-node"}:
        of_step["ntasks"] = "1"  # the others would have no terminal
    return joining.execute(client, job, _step(of_step, command), is_shell=False)


def kind_for(command: Sequence[str]) -> str:
    return _kind_at_terminal(command) if has_terminal() else protocol.PIPES


def _kind_at_terminal(command: Sequence[str]) -> str:
    is_shell = os.path.basename(command[0]) in _SHELLS and set(command[1:]) <= {"-i", "-l", "--login"}
    return protocol.SHELL if is_shell else protocol.TERMINAL


def _step(flags: Mapping[str, str], command: Sequence[str]) -> list[str]:
    return [*srun_words(), *known.spelled(flags), "--", *command]


def join_new_job(
    flags: Mapping[str, str], argv: Sequence[str], kind: str, on_start: Callable[[Status], None] = lambda job: None
) -> int:
    """Queues an interactive job with sbatch's flags, stays connected to it, and returns its exit code."""
    if "immediate" in flags:
        raise SpoolError("--immediate works here only for a step inside a job")
    client, flags = open_client(), dict(flags)
    if "dependency" in flags:
        flags["dependency"] = with_our_ids(client, flags["dependency"], flags["job-name"])
    call = SbatchCall(
        flags, with_absolute_paths(Options()).cwd or "/", is_interactive=True, has_srun_on_path=has_srun_on_path()
    )
    own = parse_script(_TEXT, _SCRIPT, call=call).options
    defaults = defaults_for(own, client, passed_over=[*interactive.UNFIT_OPTIONS, "hold", "begin"])
    options = parse_script(_TEXT, _SCRIPT, completed(Options(), defaults), call).options._replace(no_default=())

    def drop(ticket: str) -> None:
        with new_drop(client.layout, ticket) as folder:
            durable.create(folder.path / _SCRIPT, _TEXT, 0o700, synced=False)
            commit_drop(
                *(client.layout, folder, with_absolute_paths(options), own_environment()),
                script=(_SCRIPT.name, *argv),
                interactive=kind,
                sbatch=call,
            )

    return joining.queue_and_join(client, drop, kind, defaults, on_start)
