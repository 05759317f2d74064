"""Reads a user's own defaults for job options, and chooses those that apply to one job.

Only clients read the file, at submit. The daemon gets the chosen values as it gets any other option. The file may
hold secrets, so no message quotes a URL or a variable's value from it.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path

from spooler.client.spool_client import SpoolClient
from spooler.model.checkout import checkout_of
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import own_name
from spooler.model.notify import ON_END_VARIABLE, occasions_in
from spooler.model.options import ALL_DEFAULTS, OPTIONS, Options, find_option
from spooler.model.text import normal_key, read_toml

_SECRET_VARIABLE = "(?i)KEY|TOKEN|SECRET|PASSW|CREDENTIAL"
_NOT_WITH_DASK = ("gpu_mem", "preemptible", "snapshot")
_NONE = Options()

_already_warned: set[str] = set()


def defaults_file() -> Path:
    config_home = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(os.path.expanduser(config_home if os.path.isabs(config_home) else "~/.config"), "spooler/defaults.toml")


def with_defaults(
    own: Options, client: SpoolClient, is_function: bool = False, passed_over: Collection[str] = ()
) -> Options:
    """Returns a job's options, completed by the user's defaults. The arguments are those of ``defaults_for``."""
    return completed(own, defaults_for(own, client, is_function, passed_over))


def completed(own: Options, defaults: Options) -> Options:
    """Returns the options to submit. ``no_default`` has done its work, and is left out."""
    return defaults.overridden_by(own)._replace(no_default=()) if own.no_default or defaults != _NONE else own


def defaults_for(
    own: Options, client: SpoolClient, is_function: bool = False, passed_over: Collection[str] = ()
) -> Options:
    """Returns those of the user's defaults that a job with these options of its own is to get.

    ``passed_over`` names the options that this kind of job cannot have, beyond what the option table says.
    """
    if ALL_DEFAULTS in own.no_default or (defaults := _read(client.warn)) == _NONE:
        return _NONE
    left_out = {*passed_over, *own.no_default, *_unfit(own, defaults, is_function), *own.given().keys() - {"env"}}
    defaults = defaults._replace(env={name: value for name, value in defaults.env.items() if name not in own.env})
    chosen = Options(**{key: value for key, value in defaults.given().items() if key not in left_out})
    if chosen.signal:
        from spooler.model.signal_option import why_never_sent  # other submits do not pay for the import

        if why_never_sent(chosen.signal, own.time or chosen.time or _spools_time_limit(client)):
            return chosen._replace(signal=None)
    return chosen


def origin_in_words(defaults: Options) -> str:
    """Returns a clause that tells which options a job has from the file, or "" if it has none."""
    overridden = " and ".join(name for name, value in defaults.env.items() if os.environ.get(name, value) != value)
    keys = [f"env (over your own {overridden})" if key == "env" and overridden else key for key in defaults.given()]
    return f"{', '.join(keys)} {'come' if keys[1:] else 'comes'} from {defaults_file()}" if keys else ""


@contextlib.contextmanager
def naming_in_refusal(defaults: Options) -> Iterator[None]:
    """Adds to the daemon's refusal of a job that some of its options are defaults, which the user did not type."""
    try:
        yield
    except SpoolError as error:
        if origin := origin_in_words(defaults):
            raise SpoolError(f"{error} ({origin})") from None
        raise


def _unfit(own: Options, defaults: Options, is_function: bool) -> Iterator[str]:
    """Yields the options whose default does not suit this kind of job, or is at odds with the job's own options."""
    yield from (key for key, one in OPTIONS.items() if not (one.for_functions if is_function else one.for_commands))
    if is_function:
        yield "python"  # a function is pickled for the submitter's Python
    if ON_END_VARIABLE in os.environ:
        yield "on_end"  # or a default that submits a job would do so without end
    if not own.notify and (not defaults.notify or "notify" in own.no_default):
        yield "notify_on"
    if own.notify and not occasions_in(defaults.notify_on):
        yield "notify_on"  # whoever gives a URL wants a message
    if not occasions_in(own.notify_on):
        yield "notify"
    if own.gpus is not None or own.gpu_mem or "gpus" in own.no_default:
        yield from ("gpus", "gpu_mem")  # either alone changes what the other means
    if defaults.snapshot and not is_function and not checkout_of(os.path.expanduser(own.cwd or defaults.cwd or ".")):
        yield "snapshot"
    if own.has_auto_chunks or any(getattr(own, key) for key in _NOT_WITH_DASK):
        yield "dask"
    elif own.dask or (defaults.dask and "dask" not in own.no_default):
        yield from _NOT_WITH_DASK
        if defaults.has_auto_chunks:
            yield "chunksize"


def _spools_time_limit(client: SpoolClient) -> float | None:
    """Returns the time limit that the spool gives a job which asks for none."""
    from spooler.model.settings import read_settings  # other submits do not pay for the import

    with contextlib.suppress(SpoolError, OSError):
        return read_settings(client.layout.settings).limits_of(own_name()).time_for(is_interactive=False)
    return None


def _read(warn: Callable[[str], None]) -> Options:
    """Returns the file's options as they are now, and warns once if others can read its secrets."""
    if not os.path.lexists(path := defaults_file()):
        return _NONE
    try:
        found = path.stat()
        defaults, warning = _parsed(path, (found.st_ino, found.st_ctime_ns, found.st_size, found.st_mode))
    except OSError as error:
        raise SpoolError(f"cannot read your defaults: {explain(error)}") from None
    if warning and warning not in _already_warned:
        _already_warned.add(warning)
        warn(warning)
    return defaults


@lru_cache(maxsize=1)  # a loop of submits in Python parses it once
def _parsed(path: Path, version: object) -> tuple[Options, str | None]:
    """Returns the file's options, and a warning if it needs one. ``version`` changes whenever the file does."""
    table = read_toml(path, str(path))
    try:
        defaults = _options_in(table)
    except SpoolError as error:
        raise SpoolError(f"{path}: {error}") from None
    secrets = [name for name in defaults.env if re.search(_SECRET_VARIABLE, name)]
    secrets += [key for key in defaults.given() if OPTIONS[key].is_secret and key != "env"]
    if secrets and _others_can_read(path.resolve()):
        import shlex

        return defaults, f"other users can read the {secrets[0]} in {path}; run `chmod 600 {shlex.quote(str(path))}`"
    return defaults, None


def _options_in(table: dict[str, object]) -> Options:
    values = {}
    for spelling, value in table.items():
        if isinstance(value, dict) and normal_key(spelling) not in OPTIONS and any(key in OPTIONS for key in value):
            raise SpoolError(f"the options need no heading; take out [{spelling}]")
        if not OPTIONS[key := find_option(spelling)].may_be_default:
            raise SpoolError(f"{key} belongs to one job, and cannot be a default; take it out")
        if key in values:
            raise SpoolError(f"{key} is given twice")
        try:
            values[key] = OPTIONS[key].parse(value)
        except ValueError as error:  # which may quote a part of the value, such as a URL under the wrong key
            is_safe = not any(part in str(error) for part in re.findall(r"://[^\s'\"]{1,8}", str(value)))
            raise SpoolError(f"{key} {error if is_safe else 'has a value that it cannot have'}") from None
    defaults = Options(**values)  # type: ignore[arg-type]
    if stray := next((name for name in defaults.env if name.replace("-", "_") in OPTIONS), None):
        raise SpoolError(f"{stray} stands below [env], which makes it a variable; move it above that line")
    if defaults.gpus == 0 and defaults.gpu_mem:
        raise SpoolError("gpu_mem shares a card, and gpus = 0 asks for none; take out one of them")
    return defaults


def _others_can_read(path: Path) -> bool:
    """Tells whether the modes of the file and of the folders above it let another account read it."""
    return all(_lets_others(each.stat(), 0o1) for each in path.parents) and _lets_others(path.stat(), 0o4)


def _lets_others(found: os.stat_result, bit: int) -> bool:
    """A group that is named after its user and has no other member does not count."""
    import grp

    if found.st_mode & bit or not found.st_mode & bit << 3:
        return bool(found.st_mode & bit)
    with contextlib.suppress(KeyError):
        group = grp.getgrgid(found.st_gid)
        return {group.gr_name, *group.gr_mem} != {own_name()}
    return True
