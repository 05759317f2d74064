"""Implements ``spoolctl submit``.

People call it in loops, so it does not load typer. It reads its flags with the parser of script headers.
"""

import gc
import os
import sys
from collections.abc import Iterator

from spooler.cli.new_job import read_job
from spooler.cli.terminal import warn
from spooler.client.defaults import naming_in_refusal, origin_in_words
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError
from spooler.model.flags import flag_of, parse_flags, take_switches, takes_next_word
from spooler.model.layout import find_spool
from spooler.model.options import OPTIONS, Options
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.text import printable
from spooler.model.units import plural

FLAGS = {flag_of(key): one for key, one in OPTIONS.items() if one.for_commands and one.is_for_submit}
SWITCHES = {
    "--wait": "then wait for the job, and exit with its exit code",
    "--dry-run": "show what would be queued, and queue nothing",
}
_MISSPELT = {"dryrun": "--dry-run", "testonly": "--dry-run", "wait": "--wait"}
_USAGE = """\
Usage: spoolctl submit [OPTIONS] -- COMMAND [ARGUMENT]...
       spoolctl submit [OPTIONS] SCRIPT [ARGUMENT]...
       spoolctl submit [OPTIONS] - [ARGUMENT]...

  Queue a job, and print its id once it is safe on the disk. It runs in this
  directory, with this environment. A SCRIPT is copied, and its #SPOOL and
  #SBATCH lines are read. With -, the script comes from stdin. Your own
  defaults for the options go in ~/.config/spooler/defaults.toml.

Options:"""
EXAMPLES = (
    "spoolctl submit --cpus 2 --mem 1G --time 2h -- python train.py",
    "spoolctl submit job.sh   # a copy, with the options in its header",
    "spoolctl submit --time 1h - < job.sh",
    "spoolctl submit --after 7 --command 'sort data.txt | uniq -c'",
    "spoolctl submit --dry-run job.sh   # which options would it get?",
    "spoolctl submit --param lr=0.1,0.01 -- python train.py --lr {lr}",
)


def submit(spool: str | None, words: list[str]) -> int:
    if words[:1] in (["--help"], ["-h"]):
        print(_help())
        return 0
    client = SpoolClient(find_spool(spool), warn)
    switches, words = take_switches(words, SWITCHES)
    for flag, _ in _flags_as_typed(words):
        if meant := _MISSPELT.get(flag.lower().replace("-", "").replace("_", "")):
            raise SpoolError(f"{flag} is written {meant}, with no value")
    job = read_job(client, *read_flags(words))
    if "--dry-run" in switches:
        from spooler.cli.dry_run import dry_run

        dry_run(client, job, spool)
        return 0
    warnings = job.warnings(spool)  # before the job can start and change its files
    ticket = job.drop(client.layout)
    with naming_in_refusal(job.defaults):
        status = client.submitted(ticket)
    for warning in warnings:
        warn(warning)
    if status.id and sys.stderr.isatty():
        tasks = f"has {plural(sum(status.tasks.values()), 'task')}, and each " if status.tasks else ""
        warn(
            "; ".join(
                filter(None, [f"job {status.id} {tasks}asks for {status.request}", origin_in_words(job.defaults)])
            )
        )
        _tell_forecast(client, status)
    if "--wait" in switches:
        return _print_id_and_wait(client, status)
    print(status.id or status.drop)
    return 0


def _print_id_and_wait(client: SpoolClient, job: Status) -> int:
    """Waits for the job and returns its exit code. Ctrl-C ends only the waiting."""
    name = job.id or job.drop
    try:
        print(name, flush=True)
        from spooler.cli.views.waiting import exit_code_of, wait_and_report

        gc.enable()  # main() has it off, for a submit's few milliseconds
        return exit_code_of(*wait_and_report(client, [job]))
    except KeyboardInterrupt:
        warn(f"job {name} goes on; wait for it with `spoolctl wait {name}`, or end it with `spoolctl kill {name}`")
        raise


def _tell_forecast(client: SpoolClient, job: Status) -> None:
    """Says when the job is likely to start, unless that is at once."""
    from spooler.cli import forecast

    ahead = client.forecasts([job]).get(str(job.key))
    if ahead and (job := client.refresh(job)).state is State.QUEUED and not forecast.starts_at_once(ahead):
        warn(printable(f"{job.reason}; {forecast.of_start(ahead)}"))


def _help() -> str:
    """Returns the text of ``submit --help``, laid out like that of the other commands."""
    import textwrap  # a submit does not pay for the import

    helps = SWITCHES | {f"{flag} {one.metavar}": one.help for flag, one in FLAGS.items()}
    options = [
        textwrap.fill(text, 79, initial_indent=f"  {usage:<18} ", subsequent_indent=" " * 21)
        for usage, text in helps.items()
    ]
    return "\n".join([_USAGE, *options, "", "Examples:", *(f"  {example}" for example in EXAMPLES)])


def read_flags(words: list[str]) -> tuple[Options, list[str]]:
    """Parses the flags as ``parse_flags`` does, and names any dash, quote or space that was pasted into them."""
    if "".join(words).isascii():
        return parse_flags(words)
    from spooler.model import pasted

    flags = list(_flags_as_typed(words))
    try:
        options, rest = parse_flags(words)
    except SpoolError as error:
        causes = [f"{flag} has {found}" for flag, value in flags if (found := pasted.describe(flag + value))]
        raise SpoolError("; ".join([str(error), *causes[:1]])) from None
    first = rest[0] if rest and not os.path.exists(rest[0]) else ""
    if pasted.as_typed(first).lstrip().startswith("-") and (found := pasted.describe(first)):
        raise SpoolError(f"{first.partition('=')[0]} is not an option, since it has {found}")
    for flag, value in flags:
        # The shell has taken the real quotes away. Within a value, a dash or an apostrophe is likely to be meant.
        starts = [part[:1] for part in value.split("=", 1)] if flag != "--command" else [value[:1]]
        spaces = [character for character in value if character in pasted.SPACES and flag != "--command"]
        if found := pasted.describe("".join([*starts, *spaces])):
            warn(f"the value of {flag} has {found}")
    return options, rest


def _flags_as_typed(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each leading flag with its value, whether or not they are valid."""
    rest = iter(words)
    while (word := next(rest, "")).startswith("-") and word not in ("-", "--"):
        flag, _, value = word.partition("=")
        yield flag, next(rest, "") if takes_next_word(word) else value
