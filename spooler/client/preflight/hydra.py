"""Warns of a sweep whose tasks would share one of Hydra's output folders.

Hydra names a run's folder after the second in which it starts, so tasks that start together overwrite one another's
files, and all of them complete.
"""

import itertools
import os
import re
from collections.abc import Iterator

from spooler.client.preflight.surroundings import Surroundings
from spooler.model.text import read_start

_MOST_READ = 256 << 10
_MOST_FILES = 200
_SCRIPT = r"(?<![\w./-])[\w./-]{1,200}\.(?:py|sh)\b"
_MODULE = r"\s-m\s+([\w.]{1,200})"
_APP = r"(?m)^[^#\n]{0,200}\bhydra\.main\("
_CONFIG_PATH = r"""hydra\.main\((?:[^()]{0,200}?\bconfig_path\s*=)?\s*["']([^"']+)"""
_DIFFERS = r"\{(?!id\})[\w.-]*\}|\$(?!\{now:)|%f|`|override_dirname"
_CHANGES_DIRECTORY = r"""\bcd\s+(?!["']?\$\{?(?:HOME|SLURM_SUBMIT_DIR)\b)\S{0,200}[${]"""
_OTHER_CONFIG = r"\s(?:--cfg|--config-dir|--config-path|-cd|-cp)\b"
_ADVICE = {False: "hydra.run.dir=outputs/{id}/{task}", True: "hydra.run.dir=outputs/$SPOOL_JOB_ID/$SPOOL_TASK_ID"}


def hydra_warnings(job: Surroundings, command: str, script: str | None) -> Iterator[str]:
    """``command`` is the job's command as text, or the arguments of ``script``, which is the path of a copied one."""
    if not job.cwd:  # each task has a directory of its own, or it is not known
        return
    texts = {command: False}
    """Each text that may start the app, and whether it is a shell script, in which no placeholder is filled in."""
    paths = [os.path.abspath(script)] if script else _files_named(job, command)
    for path in [path for path in paths if not path.endswith(".py")]:
        texts[text := re.sub(r"(?m)^\s*#.*", "", _text_of(path))] = True
        paths += _files_named(job, text)
    for app in (path for path in paths if path.endswith(".py") and re.search(_APP, _text_of(path))):
        if not _may_have_own_folders(app, "\n".join(texts)):
            yield (
                f"tasks that start in the same second will share the Hydra folder of {os.path.basename(app)}, and "
                f"overwrite one another's files; give it the argument {_ADVICE[len(texts) > 1]}"
            )
            return


def _files_named(job: Surroundings, text: str) -> list[str]:
    names = [*re.findall(_SCRIPT, text), *(name.replace(".", "/") + ".py" for name in re.findall(_MODULE, text))]
    return [path for path in map(job.locate, names[:_MOST_FILES]) if path and os.path.isfile(path)]


def _text_of(path: str) -> str:
    return read_start(path, _MOST_READ).decode(errors="replace")


def _may_have_own_folders(app: str, commands: str) -> bool:
    """Tells whether the folder that the commands or the app's configuration choose may differ between tasks."""
    if re.search(_CHANGES_DIRECTORY, commands) or re.search(_OTHER_CONFIG, commands):
        return True
    if given := re.findall(r"hydra\.(?:run|sweep)\.dir=(\S+)", commands):
        return any(re.search(_DIFFERS, folder) for folder in given)
    configured = (folder for text in _configs_of(app) for folder in re.findall(r"(?m)^[^#\n]*?\bdir: (.*)", text))
    # A base such as ${paths.log_dir} before the time is the same for all, unless the command varies it.
    for folder in configured:
        references = re.findall(r"\$\{(?!now:)([^}]*)\}", folder)
        if "%f" in folder or (references and "${now:" not in folder):
            return True
        if any(re.search(r":|override_dirname", name) or f"{name}=" in commands for name in references):
            return True
    return False


def _configs_of(app: str) -> Iterator[str]:
    """Yields the text of each configuration file that may set Hydra's own keys."""
    if not (named := re.search(_CONFIG_PATH, _text_of(app))):
        return
    folders = itertools.islice(os.walk(os.path.join(os.path.dirname(app), named[1])), _MOST_FILES)
    paths = (os.path.join(top, name) for top, _, names in folders for name in names if name.endswith(".yaml"))
    for path in itertools.islice(paths, _MOST_FILES):
        if "/.hydra/" not in path and re.search(r"(?m)^\s*(?:hydra|run|sweep):", text := _text_of(path)):
            yield text
