"""A spool as one text file, which can be read in a review and unpacked anywhere.

Each entry is a line ``=== KIND MODE PATH`` and its content. The ledger is SQL, and other binary files are base64.
"""

import base64
import contextlib
import os
import re
import sqlite3

USER, PYTHON = "<USER>", "<PYTHON>"
"""They stand for whoever opens the spool, and for their interpreter."""

_HEADER = re.compile(r"^=== (\w+) (\d+) (.*)\n", re.MULTILINE)


def pack(root):
    entries = ((path, *_content(path)) for path in sorted(root.rglob("*")))
    return "".join(
        f"=== {kind} {path.lstat().st_mode & 0o777:o} {path.relative_to(root)}\n{text}{text and chr(10)}"
        for path, kind, text in entries
    )


def _content(path):
    if path.is_symlink():
        return "link", os.readlink(path)
    if path.is_dir():
        return "folder", ""
    if path.suffix == ".sqlite":
        with contextlib.closing(sqlite3.connect(path)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            return "sql", "\n".join([*database.iterdump(), f"PRAGMA user_version = {version};"])
    data = path.read_bytes()
    if re.fullmatch(rb"[\n -~]*", data):
        return "text", data.decode()
    return "base64", base64.b64encode(data).decode()


def entries(text):
    """(kind, mode, path, content)"""
    parts = _HEADER.split(text)[1:]
    return [(parts[i], int(parts[i + 1], 8), parts[i + 2], parts[i + 3][:-1]) for i in range(0, len(parts), 4)]


def unpack(text, root):
    root.mkdir(exist_ok=True)
    for kind, mode, name, content in entries(text):
        path = root / name
        if kind == "link":
            path.symlink_to(content)
            continue
        if kind == "folder":
            path.mkdir()
        elif kind == "sql":
            with contextlib.closing(sqlite3.connect(path)) as database:
                database.executescript(content)
        else:
            path.write_bytes(base64.b64decode(content) if kind == "base64" else content.encode())
        path.chmod(mode)
