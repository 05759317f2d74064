"""Keeps the fork hooks of ``threading`` and ``logging`` from running when a launcher forks a call.

They mend what other threads have left behind, so they have nothing to do in a process that never had another thread.
Yet they touch so many pages that they double the cost of a fork. So a launcher imports those modules with their hooks
deferred. It registers the hooks before it starts a thread, and each call registers them for its own forks.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

_MODULES = "threading", "logging"
_deferred: list[dict[str, Any]] = []


def import_with_hooks_deferred() -> None:
    """Imports both modules, and keeps their hooks for ``register``. One that was imported earlier has its hooks."""
    register_at_fork = os.register_at_fork

    def defer(**hooks: Any) -> None:
        if getattr(hooks.get("after_in_child"), "__module__", None) in _MODULES:
            _deferred.append(hooks)
        else:
            register_at_fork(**hooks)

    os.register_at_fork = defer
    try:
        for name in _MODULES:
            importlib.import_module(name)
    finally:
        os.register_at_fork = register_at_fork


def register() -> None:
    """Registers the deferred hooks, if that is still to do."""
    while _deferred:
        os.register_at_fork(**_deferred.pop(0))
