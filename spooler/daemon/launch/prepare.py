"""Builds what a launcher is told from a job's spec: the program, the directory and the environment.

``prepare`` is called with the owner's rights, and follows none of the user's paths. ``interpreter_for`` and
``clean_script`` do, so they are run by ``UserPaths`` beforehand.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from spooler.daemon.launch import slurm_env
from spooler.daemon.launch.directory import directory_of
from spooler.daemon.launch.gpu_env import GivenCards
from spooler.daemon.launch.job_ulimits import ulimits_of
from spooler.daemon.launch.shell_functions import path_for_login_shell
from spooler.daemon.launch.snapshot import with_snapshot
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.outbox import Outbox
from spooler.executor.paths import SPARE_CLOUDPICKLE_VARIABLE, spare_cloudpickle
from spooler.executor.protocol import CallFiles, Launch
from spooler.executor.system.early_signal import EarlySignal
from spooler.host.account import Account
from spooler.host.login import Login
from spooler.model import directory, durable, following, mpi, threads
from spooler.model.errors import Refused
from spooler.model.interpreter import find_python
from spooler.model.layout import JobFolder
from spooler.model.log_paths import fill_log_path
from spooler.model.placeholders import fill, fill_command
from spooler.model.script import cleaned_text
from spooler.model.shell_tools import ToolCall
from spooler.model.signal_option import number_and_seconds, recipient
from spooler.model.states import ReasonCode
from spooler.model.status import Status
from spooler.model.sweep import Shape, variable_of


@dataclass(frozen=True)
class LaunchContext:
    """What ``prepare`` needs to know besides the job itself."""

    spool: Path
    max_output: int
    cards: GivenCards
    dependency_folders: dict[str, str]
    shape: Shape | None
    """The shape of the sweep, if the job is one of its tasks."""
    cleaned_script: str | None
    """What ``clean_script`` gave for the job's script."""
    socket_prefix: str
    scratch: str | None
    """The folder that has been made for ``$SLURM_TMPDIR``."""
    tasks: Mapping[str, int]
    """How many of the sweep's tasks are in each state."""


class Interpreter(NamedTuple):
    """The interpreter that the ``python`` option means."""

    path: str
    is_in_venv: bool

    @property
    def prefix(self) -> str:
        """The folder whose ``bin`` has it."""
        return os.path.dirname(os.path.dirname(self.path))


class Setup(NamedTuple):
    """What had to be found out in the owner's own files before a job can be prepared."""

    login: Login
    python: Interpreter | None
    mpi_parameters: Sequence[str]
    """The Open MPI parameters that the files in the job's home set."""


class Prepared(NamedTuple):
    """A launch for this machine, with the parts that a backend needs to make another of it."""

    launch: Launch
    python: str
    env: dict[str, str]
    """The environment that a function's launcher starts with."""
    given: dict[str, str]
    """The ``env`` option, with a task's placeholders filled in."""
    own: dict[str, str]
    """The variables that the spool sets for this attempt."""
    files: CallFiles
    folder: JobFolder
    bundle: JobFolder
    """The folder that has the drop's files. For a task that is its sweep's."""
    shell_calls: Sequence[ToolCall]


def prepare(status: Status, spec: JobSpec, setup: Setup, outbox: Outbox, context: LaunchContext) -> Prepared:
    options, folder, account = spec.options, outbox.folder(status), outbox.account
    bundle = outbox.boxes.folder(status.name, status.id)
    if not outbox.ensure_folder(status):
        raise Refused(ReasonCode.CANNOT_START, f"its folder is gone: {folder.path}")
    values = directory.placeholder_values(bundle.where, status.id, status.task, status.inputs)
    cwd, python, env = surroundings(status, spec, setup, outbox)
    has_placeholders = bool(context.shape) and not spec.slurm.is_from_sbatch
    given = {name: fill(text, values) if has_placeholders else text for name, text in options.env.items()}
    env |= {name: text for name, text in given.items() if text != options.env[name]}
    env |= mpi.settings_for(env, setup.mpi_parameters, len(status.allocation.cpus))
    own = {
        "PWD": os.path.normpath(cwd),
        "SPOOL_DIR": str(context.spool),
        "SPOOL_JOB_DIR": folder.where,
        "SPOOL_ATTEMPT": str(status.attempt),
        SPARE_CLOUDPICKLE_VARIABLE: spare_cloudpickle(),
        **{variable_of(name): value for name, value in values.items()},
        **(slurm_env.variables(status, cwd, context.shape, account.uid) if spec.is_for_slurm else {}),
        **(slurm_env.cpus_per_task(status, options.env) if spec.is_for_slurm and status.updated else {}),
        **(path_for_login_shell(spec.script_interpreter, env) if spec.slurm.has_srun_on_path else {}),
        **(_scratch_variables(context.scratch, spec, env) if context.scratch else {}),
    }
    cards = context.cards.variables(status.booking.gpu_mem, env)
    own |= cards
    env |= cards if options.preload else {}  # a library may read them as it is imported
    argv = _argv(spec, bundle, folder, python, values if has_placeholders else None, context.cleaned_script)
    files = CallFiles(
        bundle.at(JobFolder.map),
        bundle.at(JobFolder.function),
        bundle.at(JobFolder.argument),
        folder.at(JobFolder.result),
    )
    output, error, stdin = (
        os.path.join(cwd, fill_log_path(account.expand(pattern), status, values)) if pattern else None
        for pattern in (options.output, options.error, spec.slurm.input)
    )
    ulimits = ulimits_of(spec)
    launch = Launch(
        argv=argv,
        call=[] if argv else list(files),
        task=status.task,
        followed=context.dependency_folders,
        preload=list(options.preload),
        verdict=folder.at(JobFolder.verdict),
        env=env | own if argv else own,
        cwd=cwd,
        umask=setup.login.umask,
        stdout=folder.at(JobFolder.stdout),
        stderr=folder.at(JobFolder.stderr),
        output=output,
        error=error,
        input=stdin,
        truncates=spec.slurm.truncates,
        max_output=context.max_output,
        open_files=ulimits.open_files,
        locked_memory=ulimits.locked_memory,
        cores=list(status.allocation.cpus),
        time=None,  # it is in the record
        grace=status.grace,
        makes_cwd=directory.is_in(spec.cwd_pattern, "id"),
        given_names=list(options.env),
        early_signal=early_signal_of(spec),
        socket_prefix=context.socket_prefix,
        interactive=spec.interactive or None,
    )
    if status.snapshot:
        launch = with_snapshot(launch, status, outbox.boxes, [*context.dependency_folders.values()], context.tasks)
    return Prepared(launch, python, env, given, own, files, folder, bundle, spec.shell_calls)


def _scratch_variables(folder: str, spec: JobSpec, env: Mapping[str, str]) -> dict[str, str]:
    """Slurm always sets TMPDIR. Only a script that reads it gets it here, since the path is long for a socket's."""
    return {"SLURM_TMPDIR": folder} | ({"TMPDIR": folder} if spec.slurm.needs_tmpdir and not env.get("TMPDIR") else {})


def early_signal_of(spec: JobSpec) -> EarlySignal | None:
    option = spec.options.signal
    return EarlySignal(*number_and_seconds(option), recipient(option)) if option else None


def mpi_home(status: Status, spec: JobSpec, inherited: Mapping[str, str], outbox: Outbox) -> str | None:
    """The home whose Open MPI files bear on the job. None if the job has no home, or no cores to be kept within."""
    if not status.booking.cpus:
        return None
    if (home := spec.options.env.get("HOME")) is None:
        home = inherited.get("HOME", outbox.account.home)
    elif status.task is not None:
        bundle = outbox.boxes.folder(status.name, status.id)
        home = fill(home, directory.placeholder_values(bundle.where, status.id, status.task, status.inputs))
    return home if home.startswith("/") else None


def surroundings(status: Status, spec: JobSpec, setup: Setup, outbox: Outbox) -> tuple[str, str, dict[str, str]]:
    """The directory, the Python, and the environment as far as it is the same for all of a job's tasks."""
    options, account = spec.options, outbox.account
    cwd = directory_of(status, spec, outbox).of(status.id, status.task, status.inputs)
    env = given_environment(spec, setup.login, account)
    env |= threads.counts_for(env, max(1, len(status.allocation.cpus) // (status.request.gpus or 1)))
    python = spec.python or sys.executable
    if setup.python:
        python = setup.python.path
        _choose_python(setup.python, env, options.env)
    elif (
        spec.environment is None and "PATH" not in options.env and os.path.dirname(python) not in os.get_exec_path(env)
    ):
        env["PATH"] = os.pathsep.join([*os.get_exec_path(env), os.path.dirname(python)])
    return cwd, python, env


def given_environment(spec: JobSpec, login: Login, account: Account) -> dict[str, str]:
    """The inherited variables, with those of the ``env`` option on top."""
    # A submitter's environment may lack these, so on a shared spool the account supplies defaults.
    identity = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name} if account.rights else {}
    inherited = login.environment
    if spec.is_for_slurm:  # leaves out Slurm's variables of the job or cluster that it was submitted from
        inherited = {name: value for name, value in inherited.items() if not name.startswith("SLURM_")}
    # Python holds back what it prints to a file, and the logs should show it as it comes.
    return {"PYTHONUNBUFFERED": "1", **identity, **inherited, **spec.options.env}


def _choose_python(python: Interpreter, env: dict[str, str], given: Mapping[str, str]) -> None:
    """Puts an interpreter first on PATH, and activates its venv. Tools such as uv go by VIRTUAL_ENV, not by PATH."""
    folder, prefix, path = os.path.dirname(python.path), python.prefix, os.get_exec_path(env)
    env["PATH"] = os.pathsep.join(path if path[0] == folder else [folder, *path])
    if (python.is_in_venv or env.get("CONDA_PREFIX") == prefix) and env.get("VIRTUAL_ENV") != prefix:
        for name in {"VIRTUAL_ENV", "VIRTUAL_ENV_PROMPT", "PYTHONHOME"} - given.keys():
            env.pop(name, None)
    if python.is_in_venv:
        env.setdefault("VIRTUAL_ENV", prefix)


def _argv(
    spec: JobSpec,
    bundle: JobFolder,
    folder: JobFolder,
    python: str,
    values: Mapping[str, str] | None,
    cleaned: str | None,
) -> list[str]:
    words = fill_command(spec.words(), values) if values else spec.words()
    if not spec.script:
        return words
    script = bundle.path / spec.script[0]
    if spec.options.snapshot and spec.script_in_project:  # the launcher turns this path to the copy
        script = Path(spec.script_in_project)
    elif cleaned:
        script = folder.cleaned_script
        durable.replace(script, cleaned.encode(errors="surrogateescape"), synced=False)
    return [*(spec.script_interpreter or [python]), str(script), *words]


def clean_script(path: str) -> str | None:
    """The text to run in place of a script that a shell could not read as it is."""
    if not following.is_dir(os.path.dirname(path)):
        return None  # ``prepare`` says that the job's folder is gone
    cleaned = cleaned_text(Path(path))
    return cleaned.decode(errors="surrogateescape") if cleaned else None


def interpreter_for(given: str, cwd: str, folders: Sequence[str]) -> Interpreter:
    """The interpreter that the ``python`` option means. ``folders`` are those of the job's PATH."""
    if not (found := find_python(given, cwd, folders)):
        path = os.path.abspath(os.path.join(cwd, given))
        raise Refused(ReasonCode.MISSING_INTERPRETER, f"python: no interpreter, venv or conda prefix at {path}")
    return Interpreter(found, following.is_file(f"{Interpreter(found, False).prefix}/pyvenv.cfg"))
