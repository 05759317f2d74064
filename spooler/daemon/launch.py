"""From a job's plan to what its launcher is told: the program, the directory and the environment."""

import os
import resource
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spooler.daemon.launchers import Interpreter
from spooler.daemon.outbox import Outbox
from spooler.daemon.plan import Plan
from spooler.executor.protocol import CallFiles, Launch
from spooler.host.login import Login
from spooler.model import durable, threads
from spooler.model.errors import Refused
from spooler.model.layout import JobFolder
from spooler.model.script import cleaned_text
from spooler.model.status import Status

OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
"""The limit that the daemon was started with, before it raised its own."""


def prepare(
    status: Status, plan: Plan, login: Login, outbox: Outbox, spool: Path, max_output: int, cards: Sequence[int]
) -> tuple[Interpreter, Launch]:
    """Called with the owner's rights. ``cards`` are the job's, as CUDA will number them."""
    options, folder, account = plan.options, outbox.folder(status), outbox.account
    if not folder.path.is_dir():
        raise Refused("cannot_start", f"its folder is gone: {folder.path}")
    if account.rights:  # a submitter may lack them, and the job must not be left to guess
        login = replace(
            login,
            environment={"HOME": account.home, "USER": account.name, "LOGNAME": account.name, **login.environment},
        )
    cwd = str(folder.path / account.expand(options.cwd or "."))
    # Python holds back what it prints to a file, and the logs should show it as it comes.
    env = {"PYTHONUNBUFFERED": "1", **login.environment, **options.env}
    env |= threads.counts_for(env, max(1, len(status.allocation.cpus) // (status.request.gpus or 1)))
    python = plan.python or sys.executable
    if options.python:
        python = _find_python(account.expand(options.python), cwd, env)
        env["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path(env)])
    elif (
        plan.environment is None and "PATH" not in options.env and os.path.dirname(python) not in os.get_exec_path(env)
    ):
        env["PATH"] = os.pathsep.join([*os.get_exec_path(env), os.path.dirname(python)])
    own = {
        "PWD": os.path.normpath(cwd),
        "SPOOL_DIR": str(spool),
        "SPOOL_JOB_ID": str(status.id),
        "SPOOL_JOB_DIR": str(folder.path),
        "SPOOL_ATTEMPT": str(status.attempt),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, cards)),  # empty means none, and unset all
    }
    if status.allocation.gpus:
        own["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that CUDA numbers the cards as NVML does
    argv = _argv(plan, folder, python)
    files = CallFiles(str(folder.map), str(folder.function), str(folder.argument), str(folder.result))
    output = options.output and os.path.join(cwd, account.expand(options.output.replace("{id}", str(status.id))))
    launch = Launch(
        argv=argv,
        call=[] if argv else list(files),
        verdict=str(folder.verdict),
        env=env | own if argv else own,
        cwd=cwd,
        umask=login.umask,
        stdout=str(folder.stdout),
        stderr=str(folder.stderr),
        output=output,
        max_output=max_output,
        open_files=OPEN_FILES,
        cores=list(status.allocation.cpus),
        time=status.request.time,
        grace=status.grace,
    )
    return Interpreter.for_commands() if argv else Interpreter.for_functions(python, env), launch


def _argv(plan: Plan, folder: JobFolder, python: str) -> list[str]:
    if plan.script:
        script = folder.path / plan.script[0]
        if cleaned := cleaned_text(script):
            script = folder.cleaned_script
            durable.replace(script, cleaned, synced=False)
        return [*(plan.script_interpreter or [python]), str(script), *plan.script[1:]]
    command = plan.options.command
    return ["bash", "-c", command] if isinstance(command, str) else list(command or ())


def _find_python(given: str, cwd: str, env: dict[str, str]) -> str:
    """Links are not followed, since a venv's python is one."""
    path = os.path.abspath(os.path.join(cwd, given))
    candidates = [os.path.join(path, "bin", "python"), os.path.join(path, "bin", "python3"), path]
    if "/" not in given:
        candidates.append(shutil.which(given, path=os.pathsep.join(os.get_exec_path(env))) or path)
    for candidate in candidates:
        if os.path.isfile(candidate):
            return candidate
    raise Refused("missing_interpreter", f"python: no interpreter, venv or conda prefix at {path}")
