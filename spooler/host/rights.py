"""Gives one thread a user's rights, so that the kernel decides what the daemon may touch on that user's behalf.

The effective ids change, which drops all of root's capabilities. The real uid stays 0, so the user cannot signal or
trace the daemon meanwhile. The system calls are made directly, because libc's wrappers would change every thread.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from spooler.model.errors import SpoolError

_CALLS = {  # setgroups, setresgid, setresuid, bpf
    "x86_64": (116, 119, 117, 321),
    "aarch64": (159, 149, 147, 280),
    "riscv64": (159, 149, 147, 280),
    "ppc64le": (81, 169, 164, 361),
}
_NUMBERS = dict(zip(("setgroups", "setresgid", "setresuid", "bpf"), _CALLS.get(platform.machine(), ()), strict=False))
_libc = ctypes.CDLL(None, use_errno=True)
_thread = threading.local()
_UNCHANGED = nullcontext()


@dataclass(frozen=True)
class Rights:
    """The user id, group id and supplementary groups by which the kernel checks a user's access."""

    uid: int
    gid: int
    groups: tuple[int, ...]


_OWN = Rights(os.geteuid(), os.getegid(), tuple(os.getgroups()))


def check_machine() -> None:
    if not _NUMBERS:
        raise SpoolError(f"a shared spool runs on {', '.join(_CALLS)}, and this machine is {platform.machine()}")


def system_call(name: str, *arguments: object) -> int:
    values = (ctypes.c_long(value) if isinstance(value, int) else value for value in (_NUMBERS[name], *arguments))
    if (result := int(_libc.syscall(*values))) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def of_thread() -> Rights | None:
    """The rights that this thread has taken on, if any."""
    return getattr(_thread, "rights", None)


def acting_as(rights: Rights | None) -> AbstractContextManager[None]:
    """Returns a context in which this thread has these rights, or the daemon's own for None.

    Never hold it across an ``await``, because other asyncio tasks share the thread.
    """
    return _UNCHANGED if rights == of_thread() else _changed_to(rights)


@contextmanager
def _changed_to(rights: Rights | None) -> Iterator[None]:
    before = of_thread()
    try:
        _set_thread_ids(rights)
        yield
    finally:
        _set_thread_ids(before)


def reset_thread() -> None:
    """Gives a new thread the daemon's own rights. A thread starts with those that its creator had at that moment."""
    if os.geteuid() != _OWN.uid:
        _set_thread_ids(None)


def _set_thread_ids(rights: Rights | None) -> None:
    wanted = rights or _OWN
    if os.geteuid() != _OWN.uid:
        system_call("setresuid", -1, _OWN.uid, -1)
    system_call("setgroups", len(wanted.groups), (ctypes.c_uint32 * len(wanted.groups))(*wanted.groups))
    system_call("setresgid", -1, wanted.gid, -1)
    if wanted.uid != _OWN.uid:
        system_call("setresuid", -1, wanted.uid, -1)
    _thread.rights = rights
