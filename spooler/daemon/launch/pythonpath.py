"""Keeps Spooler's entry in ``PYTHONPATH`` from changing what shell code does where the user has no ``PYTHONPATH``.

At such a prompt, ``PYTHONPATH=$PYTHONPATH:src`` leaves an empty entry, which Python takes for the current directory,
and many projects' imports work only by that. Likewise ``${PYTHONPATH:-src}`` gives ``src`` only if there is no entry.
"""

from collections.abc import Sequence

from spooler.executor.paths import PYTHONPATH_FOLDER
from spooler.executor.protocol import Launch
from spooler.model.shell_tools import JOINS_PYTHONPATH, TESTS_PYTHONPATH, ToolCall


def with_pythonpath_as_at_prompt(launch: Launch, calls: Sequence[ToolCall]) -> Launch:
    """Returns the launch of a command, changed if its shell code counts on ``PYTHONPATH`` being unset."""
    if not calls or launch.env.get("PYTHONPATH"):
        return launch
    uses = {call.tool for call in calls}
    if TESTS_PYTHONPATH in uses:
        return launch._replace(adds_to_pythonpath=False)
    if JOINS_PYTHONPATH in uses:
        return launch._replace(env=launch.env | {"PYTHONPATH": f":{PYTHONPATH_FOLDER}"})
    return launch
