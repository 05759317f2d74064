"""Translates a script's ``#SBATCH`` flags, read with Slurm's meanings, into our options."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from spooler.model.errors import SpoolError, nearest, quote
from spooler.model.options import Options, parse_options
from spooler.model.sbatch_begin import translate_begin
from spooler.model.sbatch_files import FileNames
from spooler.model.sbatch_line import KNOWN
from spooler.model.sbatch_mail import translate_mail
from spooler.model.signal_option import parse_signal, recipient
from spooler.model.slurm_job import LONGEST_TEXT, MOST_NOTES, PARTITION, SlurmJob
from spooler.model.units import parse_count, parse_size, parse_time_limit

TASKS = "SPOOL_SLURM_TASKS"
"""The variable that passes --ntasks to srun, where it is more than 1."""
GPU_BIND = "SLURM_GPU_BIND"
"""The variable that passes --gpu-bind to srun, or the binding that --ntasks-per-gpu implies."""
CPUS, FROM_SBATCH = "SPOOL_SLURM_CPUS", "SPOOL_SLURM_SBATCH"
"""More of what srun needs to know. Some programs remove the ``SLURM_`` variables before they call it."""
VARIABLES = frozenset(
    """JOB_ID JOB_NAME JOB_USER JOB_NUM_NODES NNODES JOB_NODELIST SUBMIT_DIR SUBMIT_HOST CPUS_PER_TASK CPUS_ON_NODE
    JOB_CPUS_PER_NODE GPUS GPUS_ON_NODE JOB_GPUS MEM_PER_NODE MEM_PER_CPU RESTART_COUNT ARRAY_JOB_ID ARRAY_TASK_ID
    ARRAY_TASK_COUNT ARRAY_TASK_MIN ARRAY_TASK_MAX ARRAY_TASK_STEP JOB_UID JOB_PARTITION JOB_ACCOUNT
    CLUSTER_NAME GPUS_PER_TASK OPEN_MODE TMPDIR""".split()  # noqa: SIM905
)
"""The ``SLURM_`` variables that a script gets where they apply, without that prefix."""
SBATCH_VARIABLES = frozenset(
    {"JOBID", "NODELIST", "TASKS_PER_NODE", "PROCID", "LOCALID", "NODEID", "NTASKS", "NPROCS", "NTASKS_PER_NODE"}
)
"""Those that it gets only through ``sbatch``."""

_STEP_VARIABLES = frozenset({"PROCID", "LOCALID", "NODEID", "STEP_ID", "STEPID", "STEP_NUM_TASKS", "TASK_PID"})
_INSTEAD = {"JOBID": "JOB_ID", "NODELIST": "JOB_NODELIST", "NTASKS": "CPUS_ON_NODE", "NPROCS": "CPUS_ON_NODE"}
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_MAY_BE_ZERO = {"time": {"time"}, "mem": {"mem"}, "gpus": {"gres", *_GPU_COUNTS}}
"""The flags whose 0 leaves our option unset, and must still win over a user's default."""
_RUN_AGAIN = ("requeue", "retries", "preemptible")
"""The options that start a job more than once. ``--no-requeue`` wins over a user's default for each."""
_MEGABYTE = 1 << 20


class SbatchCall(NamedTuple):
    """A job's flags, and what else ``sbatch`` knows. For a drop or ``spoolctl submit`` it has only the flags."""

    flags: Mapping[str, str]
    directory: str = ""
    script: str = ""
    is_interactive: bool = False
    """Whether it is for ``srun`` or ``salloc``, whose job has no output file."""
    has_srun_on_path: bool = False


class Export(NamedTuple):
    """What ``--export`` passes on to a job."""

    base: str
    """ALL for the submitter's environment, NONE for the owner's login environment, or NIL for none."""
    values: dict[str, str]
    names: list[str]
    """The variables that are to have the submitter's values."""

    @classmethod
    def of(cls, text: str) -> "Export":
        """As in Slurm, ALL may stand anywhere, and quotes keep a comma in a value and stay a part of it."""
        items = [item.partition("=") for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)]
        names = [name for name, equals, _ in items if not equals]
        base = "ALL" if not items or "ALL" in map(str.upper, names) else "NIL" if text.upper() == "NIL" else "NONE"
        return cls(base, {name: value for name, equals, value in items if equals}, names)


class _Flags(dict[str, str]):
    """The flags that have not been read yet. Each is removed as it is read, so those that remain have no effect."""

    def count(self, name: str) -> int:
        """Removes a flag and returns its value as a number, or 0 if it was not given."""
        return _count(name, self.pop(name, "0"))


def translate(call: SbatchCall, script_name: str, chosen: Options) -> tuple[Options, SlurmJob, list[str]]:
    """Returns our options, what else is to be kept of the flags, and a note for each that has no meaning here.

    ``chosen`` wins over the flags, and counts in what follows from them, as sbatch's command line does.
    """
    flags, is_from_sbatch = call.flags, bool(call.directory)
    unread, notes = _Flags(flags), list[str]()
    job, values = _resources(unread, chosen, notes)
    job = job._replace(submit_dir=call.directory, command=call.script, **_labels(unread, notes))
    cpus = values.get("cpus", 1)
    assert isinstance(cpus, int)
    if job.exclusive:  # only the daemon knows how many that is
        values.pop("cpus", None)
    if seconds := parse_time(unread.pop("time", "0")):
        values["time"] = f"{seconds}s"
    zeros = [key for key, names in _MAY_BE_ZERO.items() if key not in values and flags.keys() & names]
    zeros += _RUN_AGAIN if flags.get("requeue") == "no" else ()
    if zeros := zeros + ["cpus"] * job.exclusive:
        values["no_default"] = zeros
    if "signal" in unread:
        values |= _signal(unread.pop("signal"), notes)
    if array := unread.pop("array", ""):
        values["array"] = re.sub(r"[][]|%0$", "", array)
    if begin := unread.pop("begin", ""):
        values["begin"] = chosen.begin or translate_begin(begin)
    if unread.pop("hold", None) is not None:
        values["hold"] = True
    values |= _dependencies(unread.pop("dependency", ""), notes)
    values |= {key: text for key, name in (("name", "job-name"), ("cwd", "chdir")) if (text := unread.pop(name, ""))}
    name = chosen.name or str(values.get("name", script_name))
    files = _files(unread, FileNames(name, chosen.is_sweep or bool(array), is_from_sbatch), notes)
    values |= {key: files[key] for key in ("output", "error") if key in files and not call.is_interactive}
    base, env, _ = Export.of(unread.pop("export", ""))
    if base != "ALL" and not is_from_sbatch:
        notes.append("#SBATCH --export holds back no variable here")
    if job.cpus_per_task or not (is_from_sbatch or job.exclusive):
        env["SLURM_CPUS_PER_TASK"] = str(max(1, cpus // (job.tasks or 1)))
    if binding := unread.pop("gpu-bind", "") or (flags.get("ntasks-per-gpu") and f"single:{flags['ntasks-per-gpu']}"):
        env[GPU_BIND] = binding
    values["env"] = env | ({TASKS: str(job.tasks)} if job.tasks > 1 else {})
    options = parse_options(values).overridden_by(chosen)
    mail_user, mail_on = translate_mail(unread.pop("mail-type", ""), unread.pop("mail-user", ""), notes)
    job = job._replace(
        output=options.output or "",
        error=options.error or "",
        input=files.get("input", ""),
        truncates=_truncates(unread.pop("open-mode", ""), is_from_sbatch),
        requeue=unread.pop("requeue") != "no" if "requeue" in unread else None,
        uses_login=base == "NONE" and is_from_sbatch,
        has_srun_on_path=call.has_srun_on_path and "PATH" not in options.env and base == "ALL",
        mail_user=mail_user,
        mail_on=mail_on,
    )
    notes += map(_has_no_effect, itertools.islice(unread, MOST_NOTES))
    return options, job, notes


def notes_on_body(code: str, options: Options, is_bash: bool, job: SlurmJob) -> Iterator[str]:
    """Yields a note for each thing that the script's commands expect of Slurm and will not find here."""
    has_srun = re.search(r"(?<![\w-])srun\s", code)
    if has_srun and not job.is_from_sbatch:
        if not is_bash or re.search(r"\b(exec|env|nohup|timeout +\w+) +srun\s", code):
            yield "srun is a function of bash here; for exec, other shells and programs, see spoolctl install --slurm"
        elif re.search(r"\bsrun\s.*&\s+\w+=\"?\$!", code) and re.search(r"\bkill\s", code):
            yield "srun is a function of bash here, so killing its $! misses its tasks; see spoolctl install --slurm"
        elif job.tasks > 1 and re.search(r"(?<![\w-])srun\s(?![^\n]*(?<!\S)(-n|--ntasks))", code):
            yield f"srun runs its command {job.tasks} times at once, as --ntasks says; write srun -n 1 for one copy"
    if not has_srun and recipient(options.signal or "") == "srun":
        yield "#SBATCH --signal reaches only what srun starts; write --signal=B:... to signal the script"
    used = dict.fromkeys(re.findall(r"\$\{?SLURM_(\w{1,40})\b(?!:?[-=+])", code))
    given = {*re.findall(r"\bSLURM_(\w{1,40})=", code), *(name.removeprefix("SLURM_") for name in options.env)}
    given |= SBATCH_VARIABLES if job.is_from_sbatch else set()
    given |= _STEP_VARIABLES if has_srun else set()
    for name in [name for name in used if name not in VARIABLES and name not in given][:MOST_NOTES]:
        yield f"$SLURM_{name} is not set here" + (f"; see $SLURM_{_INSTEAD[name]}" if name in _INSTEAD else "")


def _has_no_effect(name: str) -> str:
    meant = name not in KNOWN and len(name) > 1 and nearest(name, KNOWN)
    note = f"#SBATCH {'--' if len(name) > 1 else '-'}{name[:80]} has no effect here"
    return f"{note}; did you mean --{meant}?" if meant else note


def _resources(unread: _Flags, chosen: Options, notes: list[str]) -> tuple[SlurmJob, dict[str, object]]:
    """Returns how Slurm's tasks share the job, and the values of our options ``cpus``, ``gpus`` and ``mem``."""
    asked = {name: _gpus(name, unread.pop(name)) for name in _GPU_COUNTS if name in unread}
    if "gres" in unread:
        asked |= _gres(unread.pop("gres"), notes)
    tasks, tasks_per_node, tasks_per_gpu = map(unread.count, ("ntasks", "ntasks-per-node", "ntasks-per-gpu"))
    _check_one_node(unread, tasks, tasks_per_node, asked)
    tasks = tasks or tasks_per_node
    if gpus_per_task := asked.get("gpus-per-task", 0):
        asked["gpus-per-task"] *= tasks or 1
    if tasks and tasks_per_gpu and not asked:
        asked["gpus"] = -(-tasks // tasks_per_gpu)
    gpus = max(asked.values(), default=0) if chosen.gpus is None else chosen.gpus
    tasks = tasks or tasks_per_gpu * gpus
    per_task, per_gpu, least = map(unread.count, ("cpus-per-task", "cpus-per-gpu", "mincpus"))
    cpus = max(gpus * per_gpu or (per_task * (tasks or 1)) or tasks, least) if chosen.cpus is None else chosen.cpus
    values: dict[str, object] = {key: number for key, number in (("cpus", cpus), ("gpus", gpus)) if number}
    mem_flag = ""
    for name, times in (("mem-per-gpu", gpus), ("mem-per-cpu", cpus or 1), ("mem", 1)):
        if name in unread and (megabytes := times * _megabytes(name, unread.pop(name))):  # 0 is "all there is"
            values["mem"], mem_flag = f"{megabytes}M", name
    if (whose := unread.pop("exclusive", None)) and whose.lower() != "exclusive":
        notes.append(f"#SBATCH --exclusive={whose[:80]} has no effect here; plain --exclusive books all your CPUs")
        whose = None
    job = SlurmJob(tasks=tasks, tasks_per_node=tasks_per_node, cpus_per_task=per_task, mem_flag=mem_flag)
    job = job._replace(gpus_per_task=gpus_per_task if gpus_per_task * (tasks or 1) <= gpus else 0)
    return job._replace(exclusive=whose is not None and chosen.cpus is None), values


def _check_one_node(unread: _Flags, tasks: int, tasks_per_node: int, gpus: Mapping[str, int]) -> None:
    if "nodes" in unread:
        needs = {"--nodes": _count("nodes", re.split("[-,]", unread.pop("nodes"))[0])}
    else:
        gpus_per_node = gpus.get("gpus-per-node", 0)
        needs = {
            "--ntasks with --ntasks-per-node": tasks_per_node and -(-tasks // tasks_per_node),
            "--gpus with --gpus-per-node": gpus_per_node and -(-gpus.get("gpus", 0) // gpus_per_node),
        }
        if tasks != 1 and re.search(r",|\[[0-9]+-", unread.get("nodelist", "")):
            raise SpoolError("--nodelist asks for several machines, and a spool has one; add --nodes=1")
    for cause, nodes in needs.items():
        if nodes > 1 and tasks != 1:  # Slurm gives one task one node, whatever was asked
            raise SpoolError(f"{cause} asks for {nodes} machines, and a spool has one; write --nodes=1 if one will do")


def _count(name: str, text: str) -> int:
    try:
        return parse_count(text)
    except ValueError as error:
        raise SpoolError(f"--{name} {quote(text)} {error}") from None


def _gpus(name: str, text: str) -> int:
    """Counts the GPUs in a value such as ``2``, ``a100:2`` or ``a100:1,v100:1``."""
    return sum(_count(name, part.rpartition(":")[2]) for part in text.split(","))


def _gres(text: str, notes: list[str]) -> dict[str, int]:
    """Counts the GPUs in ``--gres``, and notes any other resource. Here a type with no count means one card."""
    counts, others = [], []
    for part in text.split(","):
        kind, *rest = re.split("[:=]", part.lower().removeprefix("gres/").removeprefix("gres:"))
        if kind != "gpu":
            others += [part] if kind not in ("", "none") else []
        elif not rest or (len(rest) == 1 and re.fullmatch(r"(?![0-9]+$)\w[\w.-]*", rest[0])):
            counts.append(1)
        else:
            counts.append(_count("gres", rest[-1]))
    notes += [f"#SBATCH --gres {quote(','.join(others))} has no effect here"] if others else []
    return {"gres": sum(counts)} if counts else {}


def _megabytes(name: str, text: str) -> int:
    try:
        return -(-parse_size(f"{text}M" if text.isdecimal() else text) // _MEGABYTE)
    except ValueError as error:
        raise SpoolError(f"--{name} {quote(text)} {error}") from None


def parse_time(text: str) -> float:
    """Parses ``--time`` into seconds, where 0 means no limit.

    It takes minutes, M:S, H:M:S, D-H, D-H:M and D-H:M:S, and also our own durations with units.
    """
    if text.lower() in ("infinite", "unlimited", "-1"):
        return 0
    match = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,6}(?::[0-9]{1,6}){0,2})", text)
    if not match:
        with contextlib.suppress(ValueError):
            return parse_time_limit(text)
        raise SpoolError(f"--time {quote(text)} is not a time as Slurm writes it; write 90, 1:30:00 or 1-12:00:00")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _signal(text: str, notes: list[str]) -> dict[str, str]:
    """Translates ``--signal=[{R|B}:]SIGNAL[@SECONDS]``. With B it is for the script, and else for srun's tasks."""
    name, at, seconds = re.sub(r"(?i)^[RB]{1,2}:", "", text).partition("@")
    to = "script" if re.match(r"(?i)R?BR?:", text) else "srun"
    try:
        return {"signal": parse_signal(f"{to}:{name}@{seconds if at else 60}")}
    except ValueError as error:  # Slurm takes some of these, such as KILL
        notes.append(f"#SBATCH --signal has no effect here: {quote(text)} {error}")
        return {}


def _dependencies(text: str, notes: list[str]) -> dict[str, list[str]]:
    """Translates ``--dependency`` into ``after`` and ``after_any``.

    A dependency on a job that we cannot honour is refused, since the script would otherwise run too early.
    """
    found: dict[str, list[str]] = {}
    parts = dict.fromkeys(filter(None, text.split(",")))
    for part in parts:
        kind, *jobs = (f"afterany:{part}" if part.isdecimal() else part).split(":")
        key = {"afterok": "after", "afterany": "after_any"}.get(kind.lower())
        if part == "singleton":
            notes.append("#SBATCH --dependency=singleton has no effect here: jobs of one name may run together")
        elif key and jobs and "?" not in part:
            found.setdefault(key, []).extend(re.sub(r"^([0-9]+)_([0-9]+)$", r"\1.\2", job) for job in jobs)
        else:
            raise SpoolError(f"--dependency {quote(text)}: only afterok:JOB and afterany:JOB work here")
    return found


def _files(unread: _Flags, names: FileNames, notes: list[str]) -> dict[str, str]:
    """Returns the paths for those of ``output``, ``error`` and ``input`` that the job has."""
    patterns = {flag: unread.pop(flag, "") for flag in ("output", "error", "input")}
    patterns["output"] = patterns["output"] or names.default
    if patterns["error"] == patterns["output"]:
        del patterns["error"]
    return {flag: names.translate(flag, pattern, notes) for flag, pattern in patterns.items() if pattern}


def _truncates(mode: str, is_from_sbatch: bool) -> bool:
    """Slurm goes by the first letter of ``--open-mode``."""
    if mode[:1].lower() not in ("", "a", "t"):
        raise SpoolError(f"--open-mode {quote(mode)} is neither append nor truncate")
    return mode[0].lower() == "t" if mode else is_from_sbatch


def _labels(unread: _Flags, notes: list[str]) -> dict[str, Any]:
    """Returns the flags that are only kept, for squeue and sacct to show. Some mean more on a cluster."""
    labels = {name: unread.pop(name, "")[:LONGEST_TEXT] for name in ("partition", "account", "comment", "wckey")}
    if labels["partition"] not in ("", PARTITION):
        notes.append(_has_no_effect("partition"))
    notes += [_has_no_effect("account")] if labels["account"] else []
    return labels
