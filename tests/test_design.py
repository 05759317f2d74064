"""Each kind of change has one place in the source. These are the rules that import-linter cannot check."""

import ast
import re

import pytest

from harness import REPOSITORY
from spooler.model.events import TRANSITIONS
from spooler.model.states import ReasonCode

SOURCE = REPOSITORY / "spooler"


def files_with(matches, within="daemon"):
    trees = {str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in (SOURCE / within).rglob("*.py")}
    return {name for name, tree in trees.items() if any(map(matches, ast.walk(tree)))}


def attribute(*names):
    return lambda node: isinstance(node, ast.Attribute) and node.attr in names


def test_no_stage_sets_a_state_but_the_one_that_sums_a_sweep():
    def sets_state(node):
        is_replace = isinstance(node, ast.Call) and attribute("_replace")(node.func)
        return is_replace and any(keyword.arg == "state" for keyword in node.keywords)

    assert files_with(sets_state) == {"daemon/store/sweep_tasks.py"}


def test_scheduling_changes_no_job():
    assert not files_with(attribute("apply"), within="daemon/scheduling")


def test_only_a_rebuild_goes_around_the_table_of_events():
    found = files_with(lambda node: isinstance(node, ast.Name) and node.id == "restored", within=".")
    assert found and all(name.startswith("daemon/recovery/") for name in found)


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("shared", {"daemon/spool_kinds/__init__.py"}),
        # The record's first line says whether an attempt is remote.
        (
            "dask",
            {
                "daemon/store/attempt_record.py",
                *(f"daemon/backends/{n}.py" for n in ("__init__", "dask", "dask_probe")),
            },
        ),
    ],
)
def test_special_case_is_read_only_behind_its_seam(name, allowed):
    assert files_with(attribute(name)) == allowed


def test_no_stage_compares_a_reason_code_with_text():
    def compares_text(node):
        parts = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        return any(map(attribute("reason_code", "code"), parts)) and any(isinstance(p, ast.Constant) for p in parts)

    assert not files_with(compares_text)


def test_manual_lists_every_reason_code():
    manual = (REPOSITORY / "docs/reference/jobs.md").read_text()
    assert [code for code in ReasonCode if f"`{code}`" not in manual] == []


def test_contributors_diagram_is_the_table_of_events():
    arrows = re.findall(r"(\w+) --> (\w+): (.*)", (REPOSITORY / "CONTRIBUTING.md").read_text())
    drawn = {(before, event, after) for before, after, events in arrows for event in events.split(", ")}
    assert drawn == {(state, event, to.state) for (state, event), to in TRANSITIONS.items() if to.state is not state}


@pytest.mark.parametrize("package", ["cli", "client", "executor", "integrations", "model"])
def test_no_pattern_outside_the_daemon_needs_python_3_11(package):
    """Possessive quantifiers and atomic groups fail on 3.10 only when compiled, and ruff and mypy do not see them."""

    def is_too_new(node):
        return isinstance(node, ast.Constant) and re.search(r"[])sSwWdD.][*+?]\+|\d\}\+|\(\?>", str(node.value))

    assert not files_with(is_too_new, within=package)
