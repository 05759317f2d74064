"""Reads and writes the one-value files of /proc and of cgroups."""

from __future__ import annotations

import os


def write(folder: str, name: str, value: object) -> None:
    descriptor = os.open(f"{folder}/{name}", os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def try_write(folder: str, name: str, value: object) -> None:
    """Writes a value and ignores errors, for a file that the kernel may lack or a value that it may refuse."""
    try:  # noqa: SIM105  (several for each job, and suppress() costs as much as the write)
        write(folder, name, value)
    except OSError:
        pass


def read(folder: str | None, name: str) -> str:
    """Returns the file's text, or "" if the kernel has no such file or the cgroup is gone."""
    try:
        descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
        try:
            data = b""
            while more := os.read(descriptor, 8192):
                data += more
            return data.decode(errors="replace").strip()  # a process can give itself any name
        finally:
            os.close(descriptor)
    except OSError:
        return ""
