"""Keeps a cgroup's processes from opening GPUs, with a deny list under v1 and a BPF program under v2.

Both need root.
"""

import contextlib
import ctypes
import os
import re
import stat
import struct
from collections.abc import Collection

from spooler.executor.protocol import Cgroup
from spooler.executor.system import kernel_files
from spooler.host.rights import system_call

_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_LOAD_WORD, _AND, _JUMP_IF_NOT_EQUAL, _MOVE, _EXIT = 0x61, 0x57, 0x55, 0xB7, 0x95
_CHARACTER_DEVICE = 2
_CARD = re.compile(r"nvidia([0-9]+)")


def cards_other_than(minors: Collection[int]) -> list[int]:
    """Returns the device number of every /dev/nvidiaN whose N is not in ``minors``.

    That includes the cards that the spool does not give out.
    """
    numbers = []
    for name in os.listdir("/dev"):
        if (match := _CARD.fullmatch(name)) and int(match[1]) not in minors:
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISCHR((found := os.stat(f"/dev/{name}")).st_mode):
                    numbers.append(found.st_rdev)
    return numbers


def deny(group: Cgroup, numbers: Collection[int]) -> None:
    if not group.devices or not numbers:
        return
    if group.version == 1:
        for number in numbers:
            kernel_files.write(group.devices, "devices.deny", f"c {os.major(number)}:{os.minor(number)} rwm")
        return
    code, licence = ctypes.create_string_buffer(_program(numbers)), ctypes.create_string_buffer(b"")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    with contextlib.ExitStack() as descriptors:
        program = _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses))
        descriptors.callback(os.close, program)
        folder = os.open(group.devices, os.O_RDONLY | os.O_DIRECTORY)
        descriptors.callback(os.close, folder)
        _bpf(_PROG_ATTACH, struct.pack("IIII", folder, program, _ATTACH_CGROUP_DEVICE, 0))  # replaces an earlier one


def _bpf(command: int, attributes: bytes) -> int:
    return system_call("bpf", command, ctypes.create_string_buffer(attributes, len(attributes)), len(attributes))


def _program(numbers: Collection[int]) -> bytes:
    """Assembles a BPF program that denies these devices and allows all others.

    Register 1 points at (access << 16 | type, major, minor). Returning 0 denies the access.
    """

    def step(operation: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
        return struct.pack("<BBhi", operation, source << 4 | target, offset, value)

    steps = [step(_LOAD_WORD, register, 1, offset) for register, offset in ((2, 0), (3, 4), (4, 8))]
    steps.append(step(_AND, 2, value=0xFFFF))
    for number in numbers:
        checks = ((2, 4, _CHARACTER_DEVICE), (3, 3, os.major(number)), (4, 2, os.minor(number)))
        steps += [step(_JUMP_IF_NOT_EQUAL, register, offset=skip, value=value) for register, skip, value in checks]
        steps += [step(_MOVE, value=0), step(_EXIT)]
    return b"".join([*steps, step(_MOVE, value=1), step(_EXIT)])
