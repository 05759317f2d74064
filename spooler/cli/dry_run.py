"""Prints what ``submit --dry-run`` shows: the job, where each of its options comes from, and a sweep's first tasks."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from spooler.cli.new_job import NewJob
from spooler.client.defaults import defaults_file, naming_in_refusal
from spooler.client.drops.preview import Preview, preview
from spooler.client.drops.stdin import NAME
from spooler.client.preflight.wording import without_slurm
from spooler.client.spool_client import SpoolClient
from spooler.model.flags import flag_of, flags_of
from spooler.model.options import OPTIONS, Options
from spooler.model.placeholders import fill
from spooler.model.script import Script, parse_script, read_script
from spooler.model.text import printable
from spooler.model.units import plural

_TASKS_SHOWN = 5
_HIDDEN = "(hidden)"


def dry_run(client: SpoolClient, job: NewJob, spool: str | None) -> None:
    """Prints the job and its warnings, or raises the error with which it would be refused."""
    for warning in job.warnings(spool):
        client.warn(warning)
    header = _header_with_defaults(job)
    script = [job.script.path or NAME, *job.script.arguments] if job.script else []
    with naming_in_refusal(job.defaults):
        found = preview(client, header.options if header else job.options, header, script)
    for note in found.notes:
        client.warn(note)
    options = found.command.options
    summary = [("name", options.name), ("command", _command(found, header, {}))]
    if job.script:
        summary.append(("script", f"a copy of {Path(job.script.path).absolute() if job.script.path else 'stdin'}"))
    summary += [("directory", options.cwd), ("spool", str(client.layout.root))]
    if found.accepted:
        summary.append(("books", f"{found.accepted.request}{', for each task' if found.shape else ''}"))
    rows = [(label, str(text)) for label, text in summary]
    rows += _option_rows(job, found)
    rows += _task_rows(found, header) if found.shape else ()
    print("\n".join(f"{label:<10} {printable(text)}" for label, text in rows))
    client.warn("this was a dry run, so nothing was queued")


def _header_with_defaults(job: NewJob) -> Script | None:
    if not job.script:
        return None
    path = job.script.path
    return read_script(Path(path), job.options) if path else parse_script(job.stdin, Path(NAME), job.options)


def _command(found: Preview, header: Script | None, values: Mapping[str, str]) -> str:
    """Returns the command as a shell line, with a task's values in it."""
    words = found.command.words()
    if isinstance(found.command.options.command, str):
        return fill(words[-1], {name: shlex.quote(value) for name, value in values.items()})
    start = [*(" ".join(header.interpreter).split() or ["python"]), found.command.script[0]] if header else []
    return shlex.join([*start, *(fill(word, values) for word in words)])


def _option_rows(job: NewJob, found: Preview) -> list[tuple[str, str]]:
    """Returns a row for each option as a flag, with where it comes from."""
    options = without_slurm(found.command.options)
    header = job.script.header.options if job.script else Options()
    sources = ((job.flags, "the command line"), (header, "the script's header"), (job.defaults, str(defaults_file())))
    pairs = []
    for key, value in options._replace(command=None, env={}).given().items():
        if origin := next((words for source, words in sources if key in source.given()), None):
            pairs.append((_as_flags(key, value), origin))
    for name in options.env:
        pairs.append((f"--env {name}={_HIDDEN}", next(words for source, words in sources if name in source.env)))
    if no_default := job.flags.no_default:
        pairs += [(_as_flags("no_default", no_default), "the command line")] * (not options.no_default)
    pairs += [(_as_flags(key, value), "the spool's settings") for key, value in _given_by_spool(found)]
    width = min(40, max((len(flags) for flags, _ in pairs), default=0))
    return [("option", f"{flags:<{width}}  from {origin}") for flags, origin in pairs]


def _given_by_spool(found: Preview) -> Iterator[tuple[str, object]]:
    for key in ("cpus", "mem", "time") if found.accepted else ():
        assert found.accepted
        value = getattr(found.accepted.request, key)
        if getattr(found.command.options, key) is None and value and (key, value) != ("cpus", 1):
            yield key, value


def _as_flags(key: str, value: object) -> str:
    if OPTIONS[key].is_secret or key == "on_end":  # which often calls a URL with a token
        return f"{flag_of(key)} {_HIDDEN}"
    words = list(flags_of(Options(**{key: value})))  # type: ignore[arg-type]
    return words[0].lower().removesuffix("=true") if not OPTIONS[key].metavar else shlex.join(words)


def _task_rows(found: Preview, header: Script | None) -> Iterator[tuple[str, str]]:
    assert found.shape
    count, at_once, pattern = len(found.shape.numbers), found.shape.at_once, found.command.cwd_pattern
    yield "tasks", str(count) + (f", at most {at_once} at once" if at_once else "")
    for values in found.first_inputs(_TASKS_SHOWN):
        unused = [
            f"{name}={values[name]}"
            for name in found.shape.param
            if not found.command.uses(found.command.words(), name)
        ]
        where = f"{(found.command.options.cwd or '').removesuffix(pattern)}{fill(pattern, values)}"
        remarks = ", ".join([*unused, *([f"in {where}"] if pattern else [])])
        yield f"task {values['task']}", _command(found, header, values) + (f"  # {remarks}" if remarks else "")
    if count > _TASKS_SHOWN:
        yield "", f"and {plural(count - _TASKS_SHOWN, 'more task')}"
