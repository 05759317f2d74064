"""Fits a snapshot to one job: which checkout and script it is, and where the job could still reach the real code."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from spooler.client import git
from spooler.client.drops import snapshot
from spooler.client.drops.outer_copy import OuterCopy
from spooler.executor.snapshot.index import CODE
from spooler.executor.snapshot.project_paths import ProjectPaths
from spooler.model.errors import SpoolError
from spooler.model.invocation import invocation_of
from spooler.model.layout import JobFolder
from spooler.model.options import Options
from spooler.model.script import cleaned_text
from spooler.model.submission import Submission

_ABSOLUTE_PATH = re.compile(r"""(?<![\w./~-])/[^\s:;,'"`|&<>()=]+""")
_SETS_PYTHONPATH = re.compile(r"(?<![\w$])PYTHONPATH=(?!\S*\$\{?PYTHONPATH)|python[\d.]* -[A-Za-z]*[IE]\b")
_ACTS_ON_LINKS = re.compile(r"(?<![\w./-])(?:mv|rsync|rm(?= +-\w*[rR])|cp(?= +-\w*[arR])(?! +-\w*[LH])) [^;&|#\n]*")
_MOST_PLACES = 3


class Job(NamedTuple):
    """What a submit knows of a command or a script. Its paths are those of the real project."""

    options: Options
    words: Sequence[str]
    """The command, or the script's arguments."""
    script: str
    """The absolute path of the script, if it came from a file."""
    environment: Mapping[str, str]
    python: str


def survey_for(options: Options, root: str | None, spool: Path, script: str = "") -> snapshot.Project:
    """Finds the files of a job's snapshot, or raises if it cannot have one. It writes nothing."""
    assert options.snapshot
    if options.dask:
        raise SpoolError("snapshot does not work with dask, since a worker may not see the project; leave one out")
    if not root:
        raise SpoolError(
            f"snapshot copies a git checkout, and {options.cwd} is not in one; "
            "run `git init` in the project's top folder, and list its data and results in .gitignore"
        )
    outer = OuterCopy.of_this_process()
    source = outer.copy if outer and outer.root == root else root
    path = os.path.realpath(script) if script else ""
    name = path.removeprefix(f"{root}/") if path.startswith(f"{root}/") else None
    return snapshot.survey(root, source, options.snapshot, spool, name)


def add_snapshot(sent: Submission, job: Job, root: str | None, folder: JobFolder, spool: Path) -> Submission:
    """Puts the snapshot of the checkout at ``root`` into a drop, and returns the submission that goes with it."""
    script = job.script and os.path.join(os.path.realpath(os.path.dirname(job.script)), os.path.basename(job.script))
    project = survey_for(job.options, root, spool, script)
    root, state = project.root, git.state_of(project.source, snapshot.GIT_TAKES)
    _check_spool_path(job, root, spool)
    name = script and os.path.realpath(script).removeprefix(f"{root}/")
    cleaned = cleaned_text(Path(project.source, name)) if name in project.found else None
    texts = [*job.words, *job.environment.values(), *(each for some in job.options.param.values() for each in some)]
    aliases = _aliases(root, [os.environ.get("PWD", ""), job.options.cwd or "", job.script, *texts])
    taken = snapshot.read(project, state, aliases, {name: cleaned} if cleaned else {})
    taken.put(folder)
    copied = name in taken.listing.files
    by_own_name = script.removeprefix(f"{root}/") in project.found and script.startswith(f"{root}/")
    own_text = b"" if copied or not sent.script else Path(folder.path, sent.script[0]).read_bytes()
    notes = [*_on_script(job, root, copied), *_on_paths(taken, own_text), *_on_links(taken), *_on_installs(job, taken)]
    notes += [*_on_ignored_operands(job, taken), *_on_outer_files(job, project, taken)]
    in_project = (script if by_own_name else f"{root}/{name}") if copied else ""
    return sent._replace(checkout=root, git=state, script_in_project=in_project, notes=(*notes, *sent.notes))


def _check_spool_path(job: Job, root: str, spool: Path) -> None:
    """The copy lies in the spool, and its path goes into PYTHONPATH and into shell code as it is."""
    unfit = re.findall(r"[^\w@%+=,./-]", str(spool))
    if ":" in unfit or (unfit and any(root in word and " " in word for word in job.words)):
        raise SpoolError(f"this snapshot needs a spool without {unfit[0]!r} in its path, and {spool} has one")


def _aliases(root: str, texts: Iterable[str]) -> list[str]:
    """Returns the ways to write the root from the home folder, and through the links that these texts use."""
    found, home = set[str](), os.path.expanduser("~").rstrip("/")
    for path in {path for text in texts if len(text) < 1 << 16 for path in _ABSOLUTE_PATH.findall(text)}:
        if not path.startswith(root) and f"{os.path.realpath(path)}/".startswith(f"{root}/"):
            starts = (path, *map(str, Path(path).parents))
            found.update(start.rstrip("/") for start in starts if os.path.realpath(start) == root)
    for spelling in {root, *found}:
        for start in {home, os.path.realpath(home)}:
            if spelling.startswith(f"{start}/"):
                found.update(f"{mark}{spelling[len(start) :]}" for mark in (home, "~", "$HOME", "${HOME}"))
    return sorted(found - {root})


def _on_script(job: Job, root: str, is_copied: bool) -> Iterator[str]:
    if job.script and not is_copied:
        yield f"{job.script} is not among the snapshot's files, so the job runs a copy of it alone"
    elif not job.script and (place := invocation_of(job.words).script) is not None:
        path = os.path.realpath(os.path.join(job.options.cwd or "", job.words[place]))
        if os.path.isfile(path) and not path.startswith(f"{root}/"):
            yield f"{job.words[place]} is outside {root}, so it is not in the snapshot"


def _on_paths(taken: snapshot.Snapshot, own_script: bytes) -> Iterator[str]:
    """Names the lines of code that spell out the project's path. Only the job's command is changed for it."""
    paths, places = ProjectPaths(taken.listing, set(taken.listing.left_in_place)), []
    spellings = [os.fsencode(each) for each in (taken.listing.root, *taken.listing.aliases)]
    for name, data in [("the script", own_script), *taken.contents.items()]:
        is_code = name.endswith(CODE) or data.startswith(b"#!") or data is own_script
        for number, line in enumerate(data.split(b"\n") if is_code and any(s in data for s in spellings) else (), 1):
            if not line.lstrip().startswith(b"#") and any(paths.found_in(os.fsdecode(line))):
                places.append(f"{name}, line {number}")
                break
    if places:
        more = f" and {len(places) - _MOST_PLACES} more files" if len(places) > _MOST_PLACES else ""
        yield (
            f"the path {taken.listing.root} leads out of the snapshot, to your files as they will be by then "
            f"({'; '.join(places[:_MOST_PLACES])}{more}); write a relative path, or $SPOOL_SNAPSHOT"
        )


def _on_links(taken: snapshot.Snapshot) -> Iterator[str]:
    root = taken.listing.root
    for name in taken.listing.links:
        target = os.path.realpath(f"{root}/{name}")
        is_code = target.endswith(CODE) or os.path.exists(f"{target}/__init__.py")
        if is_code and not target.startswith(f"{root}/"):
            yield f"{name} is a link to {target}, which is outside the project and so not in the snapshot"
            return


def _shell_code(job: Job, taken: snapshot.Snapshot) -> list[str]:
    """Returns the job's command, its script, and the project's shell scripts that the command names."""
    command = " ".join(job.words)
    named = [name for name in taken.contents if name.endswith(".sh") and os.path.basename(name) in command]
    named.append(job.script.removeprefix(f"{taken.listing.root}/"))
    return [command, *(os.fsdecode(taken.contents.get(name, b"")) for name in named)]


def _on_ignored_operands(job: Job, taken: snapshot.Snapshot) -> Iterator[str]:
    """What git ignores is a link in the copy. After ``cp -r data work``, a change in work would be one in data."""
    cwd = os.path.realpath(job.options.cwd or "")
    linked = {f"{taken.listing.root}/{name}": name for name in taken.listing.left_in_place}
    for line in (line for text in _shell_code(job, taken) for line in _ACTS_ON_LINKS.findall(text)):
        program, *operands = (word.strip("'\"") for word in line.split() if not word.startswith("-"))
        target = operands.pop() if operands and program != "rm" else ""
        if program == "mv" and not (re.search("[/$]", target) or os.path.isdir(f"{cwd}/{target}")):
            continue  # a rename within the copy is repeated in the project
        for operand in operands:
            if not operand.endswith(("/", "/.")) and (name := linked.get(os.path.normpath(f"{cwd}/{operand}"))):
                yield (
                    f"in a snapshot {name} is a link to the real one, and `{line.strip()[:100]}` acts only on the "
                    f"link; write $SPOOL_PROJECT/{name}"
                )
                return


def _on_outer_files(job: Job, project: snapshot.Project, taken: snapshot.Snapshot) -> Iterator[str]:
    """A running job's new ignored files are not in the project yet, nor in the snapshot of a job that it submits."""
    if project.source != project.root and not (job.options.after or job.options.after_any):
        made = [name for name in taken.listing.left_in_place if not os.path.islink(f"{project.source}/{name}")]
        if made:
            yield (
                f"the project gets {', '.join(made[:_MOST_PLACES])} only when the job that submits this one has ended; "
                "to wait for that, add --after $SPOOL_JOB_ID"
            )


def _on_installs(job: Job, taken: snapshot.Snapshot) -> Iterator[str]:
    """An editable install is turned to the copy through PYTHONPATH, so the job must not drop that."""
    if not any(map(_SETS_PYTHONPATH.search, _shell_code(job, taken))):
        return
    paths = ProjectPaths(taken.listing, set(taken.listing.left_in_place))
    for prefix in (job.python, os.path.dirname(os.path.dirname(job.python)), os.path.expanduser("~/.local")):
        for pattern in ("*.pth", "__editable__*.py"):
            for path in glob.glob(f"{glob.escape(prefix)}/lib/python*/site-packages/{pattern}"):
                with contextlib.suppress(OSError):
                    if any(paths.found_in(os.fsdecode(Path(path).read_bytes()))):
                        yield (
                            "the job replaces or ignores PYTHONPATH, so the project's editable install will import "
                            "your files and not the snapshot's; write PYTHONPATH=...:$PYTHONPATH, and no -I or -E"
                        )
                        return
