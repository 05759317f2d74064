"""Whose jobs and metrics a user finds on a shared spool."""

import json

import pytest

pytestmark = pytest.mark.xdist_group("shared")

LOG = r"mkdir -p $SPOOL_JOB_DIR/logs/version_0; printf 'step,loss\n0,{v}\n' >$_/metrics.csv"
FIND = """
import spooler
spool = spooler.Spool()
print([job.id for job in spool.jobs(since="yesterday")], "secret" in spool.jobs(user="alice")._repr_html_())
"""


def test_each_user_finds_their_own_jobs_and_reads_only_their_own_metrics(shared):
    shared.configure().start()
    alice, bob, carol = map(shared.user, ("alice", "bob", "carol"))
    alice.final(sweep := alice.submit("--name", "secret", "--param", "v=2,1", "--", "bash", "-c", LOG))
    bob.final(bob.submit("--", "true"))
    assert [row["loss"] for row in json.loads(alice.ctl("result", sweep, "--sort", "loss", "--json").stdout)] == [1, 2]
    assert "belongs to alice" in bob.ctl("result", sweep, "--all", code=1).stderr
    seen = carol.ctl("result", sweep, "--all")
    assert "loss" not in seen.stdout and "metrics of alice's jobs are private" in seen.stderr
    line = f"SPOOL_DIR={shared.root} {shared.python} -c '{FIND}'"
    assert [user.shell(line).stdout for user in (alice, bob)] == ["[1] True\n", "[2] False\n"]
