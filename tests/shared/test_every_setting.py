"""A job runs under any mix of the values that the manual gives for the settings."""

import pytest
import tomli_w
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from harness import bundle
from spooler.model.settings import _PARSERS, _USER_PARSERS

pytestmark = pytest.mark.xdist_group("shared")

LONG = ["1h", "3d", "1:30:00", "1-00:00:00"]
VALUES = {
    "shared": [True],
    "admin_group": ["wardens", "lab"],
    "allowed_group": ["lab"],
    "settle": [0, 0.2, "2s"],
    "abandon_after": [600, *LONG],
    "retry_backoff": [0, "5s"],
    "capacity.cpus": [1, 16],
    "capacity.mem": ["2G", "120G"],
    "capacity.gpus": [[], [0, 1]],
    "capacity.cpus_per_gpu": [0, 4],
    "capacity.gpu_mem": ["24G"],
    "gpus.small_context": [0, "512M"],
    "gpus.ignored_programs": [[], ["Xorg", "/usr/bin/gnome-shell"]],
    "gpus.idle_after": ["1s", *LONG],
    "gpus.stop_idle_after": ["1s", *LONG],
    "limits.cgroups": [True, False],
    "limits.processes": [64, 8192],
    "limits.output": ["64K", "256M"],
    "limits.min_free_disk": [0, "1M"],
    "logs.max_size": ["1K", "10M"],
    "logs.keep": [1, 5],
    "mail.from": ["spool@lab.test"],
    "mail.server": ["127.0.0.1", "127.0.0.1:2525"],
    "scheduling.predict": [True, False],
    "shares.half_life": ["1s", *LONG],
    "shares.gpu_weight": [1, 8],
}
USER_VALUES = {
    "cpus": [False, 1, 32],
    "mem": [False, "1G", "128G"],
    "gpus": [False, 0, 4],
    "queued": [False, 1, 10000],
    "submits_per_hour": [False, 10000, 500000],
    "default_mem": [False, "200M", "1G"],
    "max_mem": [False, "1G", "64G"],
    "default_time": [False, "1h", "1d"],
    "max_time": [False, "1d", "7d"],
    "interactive_time": [False, "1h", "30d"],
    "max_grace": [False, 0, "10m"],
    "weight": [0.001, 1, 2.5, 1000],
    "keep_for": [False, *LONG],
}
LIFTED = {key: False for key, values in USER_VALUES.items() if values[0] is False}


def some_of(values):
    return st.fixed_dictionaries({}, optional={key: st.sampled_from(choices) for key, choices in values.items()})


def test_every_setting_has_values_to_try():
    assert (VALUES.keys(), USER_VALUES.keys()) == (_PARSERS.keys(), _USER_PARSERS.keys())


def test_job_completes_under_any_documented_settings(shared):
    alice = shared.start().user("alice")

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(some_of(VALUES), some_of(USER_VALUES), some_of(USER_VALUES))
    @example({}, LIFTED, {})
    @example({}, {}, LIFTED)
    @example(*({key: values[0] for key, values in table.items()} for table in (VALUES, USER_VALUES)), {})
    @example(*({key: values[-1] for key, values in table.items()} for table in (VALUES, USER_VALUES)), {})
    def check(top, everyones, alices):
        table = {"shared": True, "users": everyones | {"alice": alices}}
        for key, value in top.items():
            section, _, name = key.rpartition(".")
            (table.setdefault(section, {}) if section else table)[name] = value
        shared.layout.settings.write_text(tomli_w.dumps(table))
        assert shared.ask("reload")["lines"] == []
        ended = alice.run("call", bundle(abs, -1))
        assert ended["state"] == "completed", ended["reason"]
        assert all(map(shared.ask, ("doctor", "users", "load", "disk", "notices")))

    check()
