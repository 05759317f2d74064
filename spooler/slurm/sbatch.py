"""``sbatch``: queues a copy of a script, with Slurm's flags and Slurm's defaults.

The flags travel with the drop, and count as ``#SBATCH`` lines that come after the script's own.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from spooler.client.defaults import completed, defaults_for, naming_in_refusal
from spooler.client.drops.outer_copy import OuterCopy
from spooler.client.drops.write import commit_drop, new_drop, own_environment, take_back, with_absolute_paths
from spooler.client.preflight.surroundings import Surroundings
from spooler.client.spool_client import SpoolClient
from spooler.model import durable, sbatch_line
from spooler.model.errors import SpoolError, quote
from spooler.model.layout import JobFolder
from spooler.model.options import Options
from spooler.model.sbatch import Export, SbatchCall
from spooler.model.script import MAX_TEXT, Script, parse_script, slurm_flags
from spooler.model.selector import Selector
from spooler.model.slurm_ids import slurm_id
from spooler.model.slurm_program import has_srun_on_path
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.text import decode
from spooler.slurm.console import Failure, warn
from spooler.slurm.ids import resolve
from spooler.slurm.spool import open_client

_BAD_FLAG = 255
_COPY = "slurm_script"
_OWN_FLAGS = ("parsable", "quiet", "test-only", "verbose", "wait", "wrap")
"""The flags that say what this command does, and nothing about the job."""
_VARIABLES = {
    "ACCOUNT": "account", "ARRAY_INX": "array", "CONSTRAINT": "constraint", "CPUS_PER_GPU": "cpus-per-gpu",
    "ERROR": "error", "EXCLUSIVE": "exclusive", "EXPORT": "export", "GPUS": "gpus", "GPUS_PER_NODE": "gpus-per-node",
    "GPUS_PER_SOCKET": "gpus-per-socket", "GPUS_PER_TASK": "gpus-per-task", "GRES": "gres", "INPUT": "input",
    "JOB_NAME": "job-name", "MEM_PER_CPU": "mem-per-cpu", "MEM_PER_GPU": "mem-per-gpu", "MEM_PER_NODE": "mem",
    "NO_REQUEUE": "no-requeue", "OPEN_MODE": "open-mode", "OUTPUT": "output", "PARTITION": "partition", "QOS": "qos",
    "REQUEUE": "requeue", "RESERVATION": "reservation", "SIGNAL": "signal", "TIMELIMIT": "time", "WAIT": "wait",
    "WCKEY": "wckey",
}  # fmt: skip
"""The flag that each ``SBATCH_`` variable stands for."""
_HELP = """\
Usage: sbatch [OPTIONS] SCRIPT [ARGUMENT]...
       sbatch [OPTIONS] < SCRIPT
       sbatch [OPTIONS] --wrap COMMAND

Queues a job on this machine's spool. Flags win over SBATCH_* variables, and
those over the script's #SBATCH lines. Slurm's other flags get a note.

  Resources  -c, -n, --ntasks-per-node, --exclusive, --mem, --mem-per-cpu,
             -G, --gres=gpu:N, -t
  Files      -o, -e, -i, --open-mode, -D, --export
  Start      -a, -d, -b, -H, --requeue, --no-requeue, --signal
  Labels     -J, --comment, --mail-type, --mail-user
  Command    --parsable, -W, -Q, --test-only"""


class _Source(NamedTuple):
    """The script to queue."""

    text: bytes
    job_name: str
    path: str = ""
    """The file that it was read from, if it was."""

    @property
    def copy_name(self) -> str:
        name = os.path.basename(self.path)
        is_taken = name in (*JobFolder.RESERVED, JobFolder.manifest.name) or name.startswith(".")
        return name if name and not is_taken else _COPY


def main(argv: list[str]) -> int:
    try:
        typed, rest = sbatch_line.split_command_line(argv)
    except SpoolError as error:
        raise Failure(f'{error}; try "sbatch --help"', _BAD_FLAG) from None
    if typed.keys() & {"help", "usage", "version"}:
        from spooler.slurm.command_line import VERSION  # a submit does not pay for it

        print(VERSION if "version" in typed else _HELP)
        return 0
    source = _read_source(typed, rest)
    flags = _all_flags(source, typed)
    client = open_client()
    if "dependency" in flags:
        flags["dependency"] = with_our_ids(client, flags["dependency"], flags["job-name"])
    call = SbatchCall({key: value for key, value in flags.items() if key not in _OWN_FLAGS}, _here(), source.path)
    call = call._replace(has_srun_on_path=has_srun_on_path())
    own = parse_script(source.text, Path(source.copy_name), call=call).options
    defaults = defaults_for(own, client, passed_over=("error", "dask"))
    script = parse_script(source.text, Path(source.copy_name), completed(Options(), defaults), call)
    script = script._replace(options=script.options._replace(no_default=()))
    with naming_in_refusal(defaults):
        if "test-only" in flags:
            return _test(client, script, source, rest[1:])
        warnings = list(Surroundings(script.options).warnings())  # before the job can start and change its files
        job = _submit(client, script, source, rest[1:], call)
    for note in (*job.notes, *warnings):
        warn(f"batch job {job.id} has a note: {note}")  # batchtools takes the fourth word of both streams for the id
    if "quiet" not in flags:
        print(job.id if "parsable" in flags else f"Submitted batch job {job.id}", flush=True)
    return _exit_code(client, client.wait(job)) if "wait" in flags else 0


def _here() -> str:
    return with_absolute_paths(Options()).cwd or "/"


def _read_source(typed: Mapping[str, str], rest: Sequence[str]) -> _Source:
    if (wrap := typed.get("wrap")) is not None:
        if rest:
            raise SpoolError("Script arguments not permitted with --wrap option")
        # The first command ends the header, so that comments in the wrapped text are not read as options.
        return _Source(b"#!/bin/sh\n: made by sbatch --wrap\n" + os.fsencode(wrap) + b"\n", "wrap")
    path = _find_script(rest[0], typed.get("chdir", "")) if rest else ""
    try:
        with open(path if rest else 0, "rb", closefd=bool(rest)) as file:
            text = file.read(MAX_TEXT + 1)
    except OSError as error:
        raise SpoolError(f"Unable to open file {rest[0] if rest else 'stdin'}: {error.strerror}") from None
    if len(text) > MAX_TEXT:
        raise SpoolError(f"the script is larger than {MAX_TEXT >> 20}M; keep its data in a file of their own")
    if not text.strip():
        raise SpoolError("Batch script is empty!")
    if not decode(text[:1000]).startswith("#!"):
        raise SpoolError("This does not look like a batch script. Its first line must be such as #!/bin/sh")
    return _Source(text, os.path.basename(path), os.path.abspath(path)) if rest else _Source(text, "sbatch")


def _find_script(name: str, chdir: str) -> str:
    """As in Slurm, the folder of ``--chdir`` comes first and PATH last, unless the name starts with a dot."""
    folders = [] if name.startswith(".") else [chdir, "", *os.get_exec_path()]
    return next(filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)), name)


def _all_flags(source: _Source, typed: Mapping[str, str]) -> dict[str, str]:
    """Returns the flags of the header, the variables and the command line, each on top of the one before."""
    header = slurm_flags(source.text, source.copy_name)
    if unknown := next((name for name in header if name not in sbatch_line.KNOWN), None):
        raise Failure(f"#SBATCH has an {sbatch_line.unknown_flag(unknown)}", _BAD_FLAG)
    if "wrap" in header:
        raise SpoolError("--wrap belongs on the command line, and not in #SBATCH")
    variables = dict(
        sbatch_line.standard(flag, text)
        for name, flag in _VARIABLES.items()
        if (text := _variable(flag, os.environ.get(f"SBATCH_{name}"))) is not None
    )
    flags = sbatch_line.merged(header, variables, typed)
    return flags | {"job-name": flags.get("job-name") or source.job_name}


def _variable(flag: str, text: str | None) -> str | None:
    """Returns the value that a variable gives its flag, or None. A switch is on if that is empty, yes or not 0."""
    if text is None or not (flag in sbatch_line.SWITCHES or flag == "exclusive"):
        return text or None
    return "" if text.lower() in ("", "yes", flag) or (text.isdecimal() and int(text)) else None


def with_our_ids(client: SpoolClient, dependency: str, job_name: str) -> str:
    """Returns ``--dependency`` with the tasks that raw ids stand for, and the jobs that ``singleton`` does."""
    parts = []
    for part in dependency.split(","):
        if part == "singleton":
            live = client.listing(everything=False, where=Selector(mine=True))
            parts += [
                f"afterany:{job.id}" for job in live if job.id and job.name == job_name and not job.state.is_final
            ]
            continue
        words = part.split(":")
        for index, word in enumerate(words):
            if key := resolve(client, word):
                words[index] = slurm_id(key)
            elif index and words[0] in ("afterok", "afterany") and "?" not in part:
                raise SpoolError(f"Job dependency problem: {quote(word)} in {quote(part)} is not a job's id")
        parts.append(":".join(words))
    return ",".join(parts)


def _test(client: SpoolClient, script: Script, source: _Source, arguments: Sequence[str]) -> int:
    from spooler.client.drops.preview import preview  # a submit does not pay for it

    found = preview(client, script.options, script, [source.copy_name, *arguments])
    for note in found.notes:
        warn(note)
    warn(f"the job would be accepted, and book {found.accepted.request}" if found.accepted else "nothing was queued")
    return 0


def _submit(client: SpoolClient, script: Script, source: _Source, arguments: Sequence[str], call: SbatchCall) -> Status:
    options, inherited = with_absolute_paths(script.options), own_environment()
    if (export := Export.of(call.flags.get("export", ""))).base != "ALL":
        named = {name: inherited[name] for name in export.names if name in inherited}
        options, inherited = options._replace(env=named | dict(options.env)), {}
    call = call._replace(flags={**call.flags, "export": export.base})  # the values may be secrets, and go with env
    if outer := OuterCopy.of_this_process():
        flags = {name: outer.real(value) for name, value in call.flags.items()}
        call = call._replace(flags=flags, directory=outer.real(call.directory), script=outer.real(call.script))
    with new_drop(client.layout) as folder:
        durable.create(copy := folder.path / source.copy_name, source.text, 0o700, synced=False)
        ticket = commit_drop(
            *(client.layout, folder, options, inherited),
            script=(source.copy_name, *arguments),
            words=[*script.interpreter, str(copy)] if script.interpreter else [],
            original=source.path,
            sbatch=call,
        )
    job = client.accepted(ticket)
    if not job.id and client.is_shared:
        job = _after_restart(client, ticket)
    if not job.id:
        job = _withdrawn_or_accepted(client, job, ticket)
    if job.state is State.REJECTED:
        raise SpoolError(f"Batch job submission failed: {job.reason}")
    return job


def _after_restart(client: SpoolClient, ticket: str) -> Status:
    """Asks again once a daemon that may be restarting is back. A workflow takes a failed submit for a failed step."""
    from spooler.slurm.lookup import Lookup  # a submit does not pay for it

    with contextlib.suppress(SpoolError):
        Lookup(client).wait_for_daemon()
    return client.accepted(ticket)


def _withdrawn_or_accepted(client: SpoolClient, drop: Status, ticket: str) -> Status:
    """Takes back a drop that has got no id. A caller that hears of an error submits again, and would have two jobs."""
    if take_back(client.layout, ticket):
        raise SpoolError(f"Batch job submission failed: {drop.reason}")
    if not (job := client.accepted(ticket)).id:
        raise SpoolError(f"the job is safe and will run, but has no id yet: {job.reason}")
    return job


def _exit_code(client: SpoolClient, ended: Status) -> int:
    """Returns a job's exit code, or the highest of an array's. One that did not complete never has 0."""
    if ended.state is State.COMPLETED:
        return 0
    from spooler.slurm.lookup import Lookup  # a submit does not pay for it

    rows = Lookup(client).rows([ended], set(State) - {State.COMPLETED})
    return max((row.job.exit_code or 1 for row in rows), default=1)
