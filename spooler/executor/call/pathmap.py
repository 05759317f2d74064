"""Applies a bundle's ``map`` file, which turns paths as the submitter wrote them into paths where the call runs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def apply(mapping: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    if not isinstance(mapping, Mapping):
        raise TypeError("it must hold {path as the submitter wrote it: path at the executor}")
    paths = {PurePath(os.fsdecode(key)): os.fsdecode(value) for key, value in mapping.items()}
    mapped_files = set()

    def mapped(value: Any) -> Any:
        if isinstance(value, PurePath) and PurePath(value) in paths:
            return type(value)(paths[PurePath(value)])
        if _is_local_parsl_file(value) and id(value) not in mapped_files and PurePath(value) in paths:
            mapped_files.add(id(value))
            value.local_path = paths[PurePath(value)]
        return value

    def mapped_keyword(key: str, value: Any) -> Any:
        if key in ("inputs", "outputs") and type(value) in (list, tuple):
            return type(value)(map(mapped, value))
        if key in ("stdout", "stderr"):
            path, mode = value if isinstance(value, tuple) and len(value) == 2 else (value, "a+")
            if (isinstance(path, (str, PurePath)) or _is_local_parsl_file(path)) and PurePath(path) in paths:
                return paths[PurePath(path)], mode
        return mapped(value)

    return [mapped(value) for value in args], {key: mapped_keyword(key, value) for key, value in kwargs.items()}


def _is_local_parsl_file(value: Any) -> bool:
    """Tells whether the value is a Parsl ``File`` with a local path. A remote one has none until it is staged in.

    The class is recognised by its name, since importing Parsl takes a second.
    """
    is_file = any(
        (kind.__module__, kind.__name__) == ("parsl.data_provider.files", "File") for kind in type(value).__mro__
    )
    return is_file and bool(value.scheme == "file" or value.local_path)
