"""A job gets its submitter's ``ulimit -n`` and ``ulimit -l``, and never more than the daemon's hard limits."""

import json
import resource

import pytest

pytestmark = pytest.mark.skipif(
    0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] < 64 << 10
    or resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4000,
    reason="needs hard limits of 64K of locked memory and 4000 open files",
)

SHOW = "echo $(ulimit -Sn) $(ulimit -Sl)"
CALLS = """
import resource, spooler

def limits(_):
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0], resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] >> 10

spool = spooler.Spool(snapshot=False)
for files, locked in (3000, 48), (40, 0), (2000, 16):
    for limit, soft in (resource.RLIMIT_NOFILE, files), (resource.RLIMIT_MEMLOCK, locked << 10):
        resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))
    print({spool.submit(limits, 0).result(), spool.submit(limits, 0).result(), *spool.map(limits, range(3))})
"""


def limits(files, locked, hard=False):
    """Arguments for a process that starts with these limits. ``locked`` is in K, as ``ulimit`` has it."""

    def lower():
        for limit, value in (resource.RLIMIT_NOFILE, files), (resource.RLIMIT_MEMLOCK, locked << 10):
            resource.setrlimit(limit, (value, value if hard else resource.getrlimit(limit)[1]))

    return {"preexec_fn": lower}


def test_each_job_of_one_launcher_gets_its_own_submitters_limits(limited):
    spool = limited.configure(cpus=1).start(**limits(1000, 32))
    launchers = set()
    for files, locked in (3000, 64), (20, 0), (3000, 64), (500, 16):
        job = spool.final(spool.submit("--command", f"{SHOW} $PPID", **limits(files, locked)))
        *found, launcher = map(int, spool.stdout(job).split())
        assert (found, job["notes"]) == ([files, locked], [])
        launchers.add(launcher)
    assert len(launchers) == 1
    assert spool.stdout(spool.run("dropped.sh", SHOW)) == "1000 32\n"


def test_functions_get_them(idle):
    said = idle.start(**limits(1000, 32)).python("-c", CALLS).stdout
    assert said == "{(3000, 48)}\n{(40, 0)}\n{(2000, 16)}\n"


@pytest.mark.parametrize("ledger", ["whole", "lost"])
def test_tasks_of_a_script_keep_them_through_a_restart_and_a_retry(spool, ledger):
    (spool.scratch / "show.sh").write_text(f"{SHOW}; [ $SPOOL_ATTEMPT = 2 ]")
    job = spool.submit("--array", "0-1", "show.sh", **limits(3000, 48))
    assert spool.final(job)["state"] == "failed"
    spool.end()
    if ledger == "lost":
        spool.layout.ledger.unlink()
    spool.start().ctl("retry", job, **limits(500, 16))
    spool.when(job, state="completed")
    assert [spool.stdout(task) for task in spool.tasks(job)] == ["3000 48\n"] * 2


def test_job_that_gets_less_than_its_submitter_had_is_told_once(idle):
    spool = idle.start(**limits(2000, 32, hard=True))
    done = spool.ctl("submit", "--command", SHOW, **limits(3000, 64))
    job = spool.final(int(done.stdout))
    assert spool.stdout(job) == "2000 32\n"
    assert [note.partition(";")[0] for note in job["notes"]] == [
        "ulimit -n is 2000 in this job, and was 3000 at submit",
        "ulimit -l is 32 in this job, and was 64 at submit",
    ]
    assert done.stderr == "".join(f"spoolctl: {note}\n" for note in job["notes"])
    many = "import spooler; s = spooler.Spool(); [j.result() for j in [s.submit(abs, 1) for _ in range(30)]]"
    assert spool.python("-c", many, **limits(3000, 32)).stderr.count("ulimit") == 1


def test_job_is_told_if_the_daemon_that_starts_it_allows_less_than_the_one_that_took_it(spool):
    job = spool.submit("--hold", "--array", "0-2", "--command", SHOW, **limits(3000, 32))
    assert spool.status(job)["notes"] == []
    spool.end()
    spool.start(**limits(2000, 32, hard=True)).ctl("release", job)
    (note,) = spool.final(job)["notes"]
    assert note.startswith("ulimit -n is 2000 in this job, and was 3000 at submit")


def edited_drop(spool, ulimits):
    """Has a client write a drop for a daemon that is down, and changes the limits that it claims."""
    spool.ctl("submit", "--command", f"{SHOW} $(ulimit -Hn) $(ulimit -Hl)")
    (path,) = spool.inbox.glob("*/.submission.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ulimits": ulimits}))
    return path.parent.name


@pytest.mark.xdist_group("shared")
@pytest.mark.parametrize(
    ("claimed", "state", "output"),
    [
        ([10**30, -1], "completed", "2000 32 2000 32\n"),
        ([1500, 16 << 10], "completed", "1500 16 2000 32\n"),
        (None, "completed", "2000 32 2000 32\n"),
        (["many", 1], "rejected", ""),
        ([1], "rejected", ""),
    ],
)
def test_drop_on_a_shared_spool_gets_no_more_than_the_daemon_has(shared, claimed, state, output):
    alice = shared.start().user("alice")
    alice.ask("enrol")
    shared.end()
    ticket = edited_drop(alice, claimed)
    shared.start(**limits(2000, 32, hard=True))
    job = alice.final(ticket)
    assert (job["state"], alice.stdout(job)) == (state, output)
    assert ("was unlimited at submit" in str(job["notes"])) == (claimed == [10**30, -1])
