"""The released interface, held still: each section of ``interface.txt`` against what the code has.

Users' scripts depend on every line there. Something new gets a new line; no line is changed or taken out.
"""

import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import typer

import spooler
from spooler.cli.commands import app
from spooler.cli.commands.workflow import Scheduler
from spooler.cli.status import status_json, users_json
from spooler.cli.submit import FLAGS, SWITCHES
from spooler.cli.views import prometheus, report
from spooler.client.attempts import JobHistory
from spooler.client.sweep import Task
from spooler.integrations.lightning_resume import SaveAndResume
from spooler.model import api, settings
from spooler.model.checkout import Git
from spooler.model.history import HistoryEntry
from spooler.model.options import OPTIONS
from spooler.model.states import State
from spooler.model.status import Request, Status

LIST = Path(__file__).with_name("interface.txt")


def released():
    _, *parts = re.split(r"(?m)^\[(.+)\]$", LIST.read_text())
    return {section: set(filter(None, text.split("\n"))) for section, text in zip(parts[::2], parts[1::2], strict=True)}


def calls(name, function):
    """A keyword-only parameter has a line of its own, so that a new one changes no other."""
    given = inspect.signature(function).parameters.values()
    parameters = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    yield f"{name}{inspect.Signature([each for each in parameters if each not in keywords])}"
    yield from (f"{name}(..., {each})" for each in keywords)


def members(name, kind):
    """Only what we define, since what the standard library's bases have depends on its version."""
    yield from (f"{name} extends {base.__name__}" for base in kind.__bases__)
    for member in {*vars(kind), *inspect.get_annotations(kind)}:
        if not member.startswith("_"):
            value = vars(kind).get(member)
            yield from calls(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]


def names(module):
    for name in module.__all__:
        # Asking for current.dir would make a folder, and for current.stopping would catch TERM.
        value = getattr(module, name) if module is spooler else vars(module).get(name)
        yield f"{module.__name__}.{name}"
        if inspect.isfunction(value):
            yield from calls(name, value)
        elif inspect.isclass(value):
            yield from members(name, value)
            if "__init__" in vars(value) and not issubclass(value, spooler.Job):  # only a Spool makes those
                yield from calls(name, value.__init__)


def python():
    yield from names(spooler)
    yield from members("Task", Task)


def integration(name, library):
    pytest.importorskip(library)
    return names(importlib.import_module(f"spooler.integrations.{name}"))


def joblib():
    backends = pytest.importorskip("joblib.parallel").BACKENDS
    importlib.import_module("spooler.integrations.joblib")
    return calls('backend="spooler"', backends["spooler"].__init__)


def lightning():
    """Read from the source, since Lightning is not among the development dependencies."""
    for name in ("lightning", "pytorch_lightning"):
        source = Path(importlib.util.find_spec(f"spooler.integrations.{name}").origin).read_text()
        yield from (f"spooler.integrations.{name}.{kind}" for kind in re.findall(r"(?m)^class (\w+)", source))
    yield from calls("SpoolCheckpoint", SaveAndResume.__init__)


def usages(prefix, command):
    arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
    yield " ".join([prefix, *arguments])
    if arguments == ["[JOB]..."]:
        yield f"{prefix} JOB..."
    for option in (each for each in command.params if each.param_type_name == "option"):
        value = "" if option.is_flag else f" {option.metavar or 'VALUE'}"
        yield from (f"{prefix} {flag}{value}{' (repeats)' if option.multiple else ''}" for flag in option.opts)


def spoolctl():
    group = typer.main.get_command(app)
    yield from usages("spoolctl", group)
    yield from (f"spoolctl {flag}" for flag in group.context_settings["help_option_names"])
    for name, command in group.commands.items():
        yield from usages(f"spoolctl {name}", command)
    yield from (f"spoolctl workflow --scheduler {choice}" for choice in Scheduler)
    yield from (f"spoolctl submit {flag}" for flag in SWITCHES)
    for flag, option in FLAGS.items():
        yield f"spoolctl submit {flag} {option.metavar}{' (repeats)' if option.repeats else ''}".strip()


def setting_keys():
    return [*settings._PARSERS, *(f"users.{key}" for key in settings._USER_PARSERS)]


def keys(table):
    for key, value in table.items():
        yield from (f"{key}.{inner}" for inner in value) if isinstance(value, dict) else [key]


def status_fields():
    def filled(fields):
        return fields._replace(**{name: 1 for name, value in fields._asdict().items() if value is None})

    least = Status(1, "name", "user", State.QUEUED, "reason", "code")
    always = set(keys(least.to_json()))
    most = filled(least)._replace(request=filled(Request()), pool=("name", 1), earlier_attempts=[{}])
    most = most._replace(git=Git())
    on_cards = {"usage": least._replace(request=Request(gpus=1)).to_json()["usage"]}
    return [key if key in always else f"{key} (where it is set)" for key in keys(most.to_json() | on_cards)]


def attempt_fields():
    """What ``status JOB --json`` adds to a status."""
    job = Status(1, "name", "user", State.RUNNING, "reason", "code", started="2027-01-05T08:00:00.000Z")
    job = job._replace(request=Request(gpus=1))
    ahead = api.JobForecast(job="1", start=None, earliest=None, latest=None, end=None, why_none=None)
    shown = status_json(job, JobHistory([HistoryEntry.of_attempt(job)], []), ahead)
    added = {key: shown[key] for key in shown.keys() - job.to_json().keys()}
    return ["attempts", *(f"attempts[].{key}" for key in keys(added.pop("attempts")[0])), *keys(added)]


def ones(kind, **fields):
    return kind(**dict.fromkeys(kind.__annotations__, 1) | fields)


def user_fields():
    return users_json([ones(api.UserLoad)])[0]


def metric_names():
    user = ones(api.UserMeasures, user="ada", ended=ones(api.UsageRow))
    machine = ones(api.MachineLoad, cpus=(1, 1), mem=(1, 1), cards=[ones(api.CardLoad, jobs=[])])
    text = prometheus.text_of(machine, [], ones(api.Measures, users=[user])).decode()
    return [re.sub(r'=".*?"', "", line.rpartition(" ")[0]) for line in text.splitlines() if line[0] != "#"]


SECTIONS = {
    "python": python,
    "current": lambda: names(spooler.current),
    "parsl": lambda: integration("parsl", "parsl"),
    "dask": lambda: integration("dask", "dask_jobqueue"),
    "joblib": joblib,
    "lightning": lightning,
    "spoolctl": spoolctl,
    "options": lambda: OPTIONS,
    "settings": setting_keys,
    "status": status_fields,
    "status JOB --json": attempt_fields,
    "status --users --json": user_fields,
    "report --json": lambda: report.keys(by_name=True),
    "metrics": metric_names,
    "states": lambda: [f"{state} (final)" if state.is_final else str(state) for state in State],
}


@pytest.mark.parametrize("section", sorted({*SECTIONS, *released()}))
def test_interface_keeps_all_that_was_released_and_lists_all_that_is_new(section):
    listed, found = released()[section], set(SECTIONS[section]())
    if gone := sorted(listed - found):
        pytest.fail("\n".join(["These were released, and are changed or gone. Put them back:", *gone]), pytrace=False)
    if new := sorted(found - listed):
        advice = f"These are new. Make them private, or document them and add them to [{section}] in {LIST.name}:"
        pytest.fail("\n".join([advice, *new]), pytrace=False)


def test_spool_and_its_futures_have_no_public_attribute_that_the_list_cannot_see(tmp_path):
    spool = spooler.Spool(tmp_path)
    ended = Status(1, "name", "user", State.COMPLETED, "reason", "code")
    for made in (spool, *(kind(spool._client, ended) for kind in (spooler.Job, spooler.Sweep, Task))):
        assert [name for name in vars(made) if not name.startswith("_")] == []
