"""A user's many launchers of commands, which are forked from one template."""

import signal
import sys

import psutil
import pytest

from harness import Gate, is_alive, until
from spooler.executor.protocol import TEMPLATE_NAME as NAME
from spooler.executor.system import kernel_files

TASKS = 7


@pytest.fixture(params=["personal", "shared"])
def spool_and_user(request):
    spool = request.getfixturevalue("idle" if request.param == "personal" else "shared").configure(cpus=2 * TASKS)
    return spool.start(), spool if request.param == "personal" else spool.user("alice")


def launchers_of(user, job):
    until(lambda: all(task["started"] and user.stdout(task) for task in user.tasks(job)))
    return [psutil.Process(int(user.stdout(task))) for task in user.tasks(job)]


def templates_of(spool):
    children = psutil.Process(spool.pid()).children()
    return [each for each in children if is_alive(each.pid) and kernel_files.read(f"/proc/{each.pid}", "comm") == NAME]


def waiting_sweep(user, gate, tasks=TASKS):
    return user.submit("--array", f"1-{tasks}", "--", "sh", "-c", f"echo $PPID; {gate.wait}; exit {{task}}")


def test_forked_launchers_obey_orders_and_outlive_the_daemon_and_their_template(spool_and_user):
    spool, user = spool_and_user
    launchers = launchers_of(user, job := waiting_sweep(user, gate := Gate(user.home / "gate")))
    (template,) = templates_of(spool)
    forked = [task for task, launcher in enumerate(launchers, 1) if launcher.ppid() == template.pid]
    assert forked and len(set(launchers)) == TASKS
    assert {(each.name(), each.uids()) for each in launchers} == {("spool-launcher", launchers[0].uids())}
    user.kill(f"{job}.{forked[0]}")
    assert until(lambda: user.tasks(job)[forked[0] - 1]["signal"]) == signal.SIGTERM
    spool.crash()
    until(lambda: not is_alive(template.pid))
    gate.open()
    spool.start()
    user.final(job)
    assert [task["exit_code"] for task in user.tasks(job)] == [
        n if n != forked[0] else None for n in range(1, TASKS + 1)
    ]


def test_jobs_start_although_the_template_has_died(spool_and_user):
    spool, user = spool_and_user
    launchers_of(user, waiting_sweep(user, gate := Gate(user.home / "gate")))
    (dead,) = templates_of(spool)
    dead.kill()
    until(lambda: not is_alive(dead.pid))
    launchers_of(user, waiting_sweep(user, gate, tasks=1))
    (launcher,) = launchers_of(user, waiting_sweep(user, gate, tasks=1))
    assert [launcher.parent()] == templates_of(spool) != [dead]
    gate.open()


IMPATIENT_DAEMON = """
import sys
from spooler.daemon.__main__ import main
from spooler.daemon.launch import launcher_pool
launcher_pool._FORK_TAKES = 0
sys.exit(main(sys.argv[1], detach=False))
"""


def test_jobs_start_although_the_template_does_not_answer_in_time(idle, gate):
    spool = idle.configure(cpus=TASKS).start([sys.executable, "-c", IMPATIENT_DAEMON])
    assert len(set(launchers_of(spool, waiting_sweep(spool, gate)))) == TASKS
