"""Works out what a drop would become, without writing it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from spooler.client.connection import DaemonDown, send
from spooler.client.drops import write
from spooler.client.drops.outer_copy import OuterCopy
from spooler.client.drops.snapshot_job import survey_for
from spooler.client.spool_client import SpoolClient
from spooler.model import api, moment
from spooler.model.checkout import checkout_of
from spooler.model.errors import SpoolError
from spooler.model.job_command import JobCommand
from spooler.model.options import Options
from spooler.model.script import Script
from spooler.model.script_body import CARDS
from spooler.model.signal_option import why_never_sent
from spooler.model.status import Status
from spooler.model.submission import Environment
from spooler.model.sweep import EACH, Shape, lines_in
from spooler.model.ulimits import Ulimits


class Preview(NamedTuple):
    """A job that would be accepted, as far as that can be known."""

    command: JobCommand
    """Its options have a name and full paths, as those of the drop would."""
    shape: Shape | None
    lines: Sequence[str]
    notes: Sequence[str]
    accepted: Status | None
    """The job as the daemon would accept it, or None if the daemon could not be asked."""

    def first_inputs(self, most: int) -> Iterator[dict[str, str]]:
        """Yields the values of the placeholders for each of a sweep's first tasks."""
        assert self.shape
        for number in self.shape.numbers[:most]:
            line, values = self.shape.values(number)
            yield {"task": str(number), **({EACH: self.lines[line]} if self.lines else {}), **values}


def preview(client: SpoolClient, options: Options, header: Script | None = None, script: Sequence[str] = ()) -> Preview:
    """Returns what a submit would queue, and raises the error with which it would be refused.

    For a script, ``options`` are those of its ``header``, and ``script`` is its path and its arguments.
    """
    original = os.path.abspath(script[0]) if script else ""
    words = [*header.interpreter, os.path.abspath(script[0])] if header else write.words_of(options)
    if script:
        write.check_script_name(name := Path(script[0]).name)
        script = (name, *script[1:])
    name = options.name or (script[0] if script else write.name_of(options))
    options = write.with_absolute_paths(options._replace(name=name))
    options = options._replace(begin=options.begin and moment.fixed(options.begin))
    if options.snapshot:
        root, outer = checkout_of(options.cwd, original), OuterCopy.of_this_process()
        survey_for(options, outer.real(root) if outer and root else root, client.layout.root, original)
    inherited = Environment.of(write.own_environment(), options.env).inherited  # which refuses one that is too large
    lines = lines_in(write.read_list(options.each), options.each) if options.each else []
    command = JobCommand(options, tuple(script), write.cwd_pattern(options.cwd))
    shape, notes = command.checked_shape(len(lines), is_function=False)
    notes += header.notes if header else ()
    notes += write.shell_calls(words, options, {**inherited, **options.env})[1]
    is_for_slurm = bool(header and header.is_for_slurm)
    # The daemon needs neither the command nor the sweep, and of the environment only the choice of cards.
    asked = options._replace(command=None, array=None, param={}, each=None, snapshot=None)
    request = api.DryRun(
        options=asked._replace(env={CARDS: options.env[CARDS]} if CARDS in options.env else {}).spelled(),
        inherited={CARDS: inherited[CARDS]} if CARDS in inherited else {},
        is_for_slurm=is_for_slurm,
        ulimits=list(Ulimits.soft()),
        header=header.slurm.to_json() if header else {},
    )
    try:
        (accepted,) = send(client.layout, request).jobs
    except DaemonDown as down:
        client.warn(f"{down}, so the job was not checked against the machine's size, your caps or the queue")
        if options.time and not is_for_slurm and (problem := why_never_sent(options.signal, options.time)):
            raise SpoolError(problem) from None
        return Preview(command, shape, lines, notes, None)
    return Preview(command, shape, lines, [*notes, *accepted.notes], accepted)
