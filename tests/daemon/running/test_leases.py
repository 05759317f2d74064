"""Sweeps whose short tasks are leased to a slot, on a personal and on a shared spool."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import sys
import textwrap
from collections import Counter

import psutil
import pytest

from harness import LIVE, Gate, Spool, is_alive, needs_cgroups, text_of, until, write
from spooler.executor import lease, protocol
from spooler.executor.system import kernel_files
from spooler.model.target import Key

pytestmark = needs_cgroups
on_both_kinds = pytest.mark.parametrize("kind", ["personal", "shared"])

DAEMON = """
import sys
from spooler.daemon.__main__ import main
from spooler.daemon.running import leases
leases.LASTS, leases.RECALLED_AFTER, leases._SHORT, leases._SURPLUS = {lasts}, {lasts} * 1.5, 600, 1e6
{changes}
sys.exit(main(sys.argv[1], detach=False))
"""


class Slot:
    """A spool with one CPU, which leases at any speed of the machine. A sweep's task 0 runs alone, and 1 has a lease.

    By default the lease never runs out, so a task that waits at the gate keeps it open.
    """

    def __init__(self, spool, user, python):
        self.spool, self.user, self.python = spool, user, python
        self.gate, self.ran = Gate(user.home / "gate"), user.home / "ran"

    def start(self, lasts=600, changes=""):
        command = self.python, "-I", "-c", DAEMON.format(lasts=lasts, changes=changes)
        Spool.start(self.spool, command if self.spool is self.user else self.spool.in_namespace(*command))
        return self

    def sweep(self, in_task_3="true", *options, tasks="0-5"):
        line = f"echo $SPOOL_TASK_ID >> {self.ran}; if [ $SPOOL_TASK_ID = 3 ]; then {in_task_3}; fi"
        return self.user.submit("--array", tasks, *options, "--", "sh", "-c", line)

    def run_script(self, program):
        """Runs a Python program as the user, and returns the tasks of the sweep that it makes."""
        write(self.user.home / "submit.py", textwrap.dedent(program))
        line = f"cd {self.user.home}; SPOOL_DIR={self.user.root} {self.python} submit.py"
        assert not (os.system(line) if self.user is self.spool else self.user.shell(line).returncode)
        return self.ended(1)

    def held_at_task_3(self, *options):
        job = self.sweep(self.gate.wait, *options)
        until(lambda: 3 in self.runs())
        assert self.states(job) == "completed running queued queued queued queued"
        return job

    def runs(self):
        return list(map(int, text_of(self.ran).split()))

    def states(self, job):
        return " ".join(task["state"] for task in self.user.tasks(job))

    def record(self, job, task):
        return self.spool.layout.record(Key(job, task), 1)

    def ended(self, job):
        """The sweep's tasks once it has ended, each the same in its status.json, and none run twice."""
        sweep, tasks = self.user.final(job), self.user.tasks(job)
        assert sweep["tasks"] == Counter(task["state"] for task in tasks)
        for task in (task for task in tasks if task["started"]):
            assert self.user.on_disk(task) == task
        assert len(self.runs()) == len(set(self.runs()))
        until(lambda: not os.listdir(self.spool.layout.records))
        return tasks


@pytest.fixture
def kind():
    return "personal"


@pytest.fixture
def slot(kind, request):
    spool = request.getfixturevalue("idle" if kind == "personal" else "shared").configure(cpus=1)
    slot = Slot(spool, spool, sys.executable) if kind == "personal" else Slot(spool, spool.user("alice"), spool.python)
    yield slot
    slot.gate.open()


def process_named(name):
    children = psutil.Process().children(recursive=True)
    (found,) = [each for each in children if kernel_files.read(f"/proc/{each.pid}", "comm") == name]
    return found


@on_both_kinds
def test_leased_task_gets_what_a_task_by_itself_gets(slot):
    lines = write(slot.user.home / "lines", "a 100% b\n{task}\n'\"é\n$x\n")
    show = (
        'printf "%s\\n" "$@" {} {n}; pwd; umask; ulimit -n; cat /proc/self/oom_score_adj; ls /proc/self/fd;'
        "grep -E '^(SigBlk|Uid)' /proc/self/status; readlink /proc/$$/fd/0; env | sort;"
        "[ $$ = $(cut -d' ' -f6 /proc/$$/stat) ] && echo leader; cat /proc/$PPID/comm /proc/self/cgroup >&2;"
        "grep Cpus_allowed_list /proc/self/status >&2"
    )
    words = "--each", lines, "--param", "n=1,2", "--name", "50%", "--", "sh", "-c", show, "sh", "<{}>{task}", "{dir}/x"
    user = slot.start().user
    leased = slot.ended(user.submit(*words, umask=0o027))
    alone = slot.ended(user.submit("--signal", "USR1@1s", "--time", "1h", *words, umask=0o027))
    assert [user.stderr(task).split()[0] for task in leased] == ["spool-launcher"] + ["spool-runner"] * 7
    assert {user.stderr(task).split()[0] for task in alone} == {"spool-launcher"}
    assert len({user.stderr(task) for task in leased[1:]}) == 1 and "-1.1-1\n" in user.stderr(leased[7])
    for task in (*leased, *alone):
        assert [int(user.stderr(task).split()[-1])] == task["allocation"]["cpus"]
    for one, other in zip(leased, alone, strict=True):
        assert user.stdout(one) == user.stdout(other).replace("%@2", "%@1").replace("JOB_ID=2", "JOB_ID=1")
        own = "id", "submitted", "started", "ended", "usage", "request", "drop", "allocation"
        assert one | dict.fromkeys(own) == other | dict.fromkeys(own)
        modes = [
            {path.name: path.stat().st_mode for path in (folder, *folder.iterdir())}
            for folder in map(user.folder, (one, other))
        ]
        assert modes[0] == modes[1]
    times = [task[when] for task in leased for when in ("started", "ended")]
    assert times == sorted(times)
    assert [entry["event"] for entry in user.ask("history", job="1.4")["entries"]] == ["accept", "start", "complete"]


def test_chunks_share_a_lease(slot):
    program = """if True:
        import os, spooler
        print(*spooler.Spool().map(lambda x: os.getppid(), range(12), chunksize=2))"""
    parents = slot.start().spool.python("-c", program).stdout.split()
    assert len(parents) == 12 and len(set(parents[2:])) == 1 and parents[0] != parents[2]


def test_sweep_whose_tasks_never_complete_plainly_stops_getting_leases(slot):
    program = """if True:
        import os, sys, spooler
        def call(x):
            print(open(f"/proc/{os.getppid()}/comm").read())
            sys.exit(0)
        spooler.Spool().sweep(call, x=range(6)).result()"""
    slot.start().spool.python("-c", program)
    parents = [slot.user.stdout(task).strip() for task in slot.ended(1)]
    assert parents == ["spool-launcher", "spool-runner", *["spool-launcher"] * 4]


@on_both_kinds
def test_each_leased_call_has_a_fresh_process_and_its_own_end(slot):
    program = """
        import os, random, spooler
        seen = []
        def call(x):
            seen.append(x)
            if x == 3:
                raise ValueError("three")
            if x == 6:
                os._exit(0)
            parent = open(f"/proc/{os.getppid()}/comm").read().strip()
            return seen, os.environ["SPOOL_TASK_ID"], sorted(os.listdir("/proc/self/fd")), parent, random.random()
        spooler.Spool().sweep(call, x=range(12)).exception()"""
    user, tasks = slot.user, slot.start().run_script(program)
    assert [(task["task"], task["reason_code"]) for task in tasks if task["state"] != "completed"] == [
        (3, "exception"),
        (6, "no_result"),
    ]
    results = {task["task"]: user.result(task) for task in tasks if task["state"] == "completed"}
    assert all(result[:3] == ([x], str(x), list("0123")) for x, result in results.items())
    assert {results[x][3] for x in (1, 2, 4, 5, 7, 8)} == {"spool-runner"}
    assert len({result[4] for result in results.values()}) == len(results)
    assert sorted(os.listdir(user.folder(tasks[8]))) == ["result", "status.json", "stderr.log", "stdout.log"]


def results_of(slot, program):
    return list(map(slot.user.result, slot.start().run_script(program)))


@on_both_kinds
def test_plain_function_is_loaded_once_for_a_lease_and_each_call_has_its_own_copy(slot):
    program = """
        import os, sys, spooler
        seen = []
        def note(value):
            seen.append(value)
        def call(settings, box):
            note(box[0])
            settings["calls"] += 1
            box.append("used")
            if box[0] == 1:
                os.unlink(os.environ["SPOOL_JOB_DIR"] + "/../../../argument")
            return seen, settings, box, sys.argv[0], sys.path[0], sys.modules["__main__"].note is note
        spooler.Spool().sweep(call, {"calls": 0}, box=[[n] for n in range(5)]).exception()"""
    home = str(slot.user.home)
    assert results_of(slot, program) == [([n], {"calls": 1}, [n, "used"], "submit.py", home, True) for n in range(5)]


@pytest.mark.parametrize(
    "call",
    [
        "sweep(lambda x, pid: pid == os.getpid(), x=range(5), pid=PidAtLoad())",
        "sweep(lambda pid: pid == os.getpid(), pid=[os.getpid(), *(PidAtLoad() for _ in range(4))])",
        "sweep(lambda x: helper.pid == os.getpid(), x=range(5))",
        "sweep(helper.is_imported_here, x=range(5))",
    ],
    ids=["argument", "input", "module", "function by name"],
)
def test_what_runs_code_as_it_loads_is_loaded_in_each_leased_call(slot, call):
    helper = "import os\npid = os.getpid()\ndef is_imported_here(x): return pid == os.getpid()"
    write(slot.user.home / "helper.py", helper)
    program = f"""
        import os, helper, spooler
        class PidAtLoad:
            def __reduce__(self):
                return os.getpid, ()
        spooler.Spool().{call}.exception()"""
    assert results_of(slot, program)[1:] == [True] * 4


def test_function_that_is_a_leased_calls_input_is_the_scripts_own(slot):
    program = """
        import spooler
        def relu(x):
            return max(x, 0)
        def same(x):
            return x
        def call(seed, activation):
            return "relu" if activation is relu else "same" if activation is same else "neither"
        spooler.Spool().sweep(call, seed=range(3), activation=[relu, same]).exception()"""
    assert results_of(slot, program) == ["relu", "same"] * 3


def test_file_that_a_leased_call_leaves_open_in_a_global_is_flushed(slot):
    program = """
        import spooler
        def note(text):
            log.write(text)
        def call(x):
            global log
            log = open(f"log-{x}", "w")
            note("done")
        spooler.Spool().sweep(call, x=range(4)).exception()"""
    slot.start().run_script(program)
    assert [text_of(slot.user.home / f"log-{x}") for x in range(4)] == ["done"] * 4


def test_arguments_of_a_call_are_freed_before_its_result_is_pickled(slot):
    program = """
        import spooler
        def call(kept, x):
            class Report:
                def __del__(self):
                    print("freed")
            class Result:
                def __reduce__(self):
                    print("pickled")
                    return int, ()
            kept.append(Report())
            return Result()
        spooler.Spool().sweep(call, [], x=range(4)).exception()"""
    assert list(map(slot.user.stdout, slot.start().run_script(program))) == ["freed\npickled\n"] * 4


def test_module_that_cannot_be_preloaded_is_imported_alike_in_each_leased_call(slot):
    write(slot.user.home / "settings.py", "import sys\nwords = list(sys.argv)")
    program = """
        import spooler
        def call(x):
            import settings
            return settings.words
        spooler.Spool().options(preload=["settings"]).sweep(call, x=range(4)).exception()"""
    alone, *leased = results_of(slot, program)
    assert leased == [alone] * 3


def test_exit_handler_of_a_call_runs_after_the_main_thread_has_ended(slot):
    program = """
        import atexit, threading, spooler
        def call(x):
            atexit.register(lambda: print(threading.main_thread().is_alive()))
        spooler.Spool().sweep(call, x=range(3)).exception()"""
    assert list(map(slot.user.stdout, slot.start().run_script(program))) == ["False\n"] * 3


def test_leased_call_can_start_workers_that_find_the_scripts_functions(slot):
    program = """
        import spooler
        def double(x):
            return 2 * x
        def call(method):
            import multiprocessing
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(double, [21])
        spooler.Spool().sweep(call, method=["fork", "spawn", "fork"]).exception()"""
    assert results_of(slot, program) == [[42]] * 3


def test_call_has_the_fork_hooks_of_threading_and_logging_and_its_own_thread_id(slot):
    program = """
        import logging, os, threading, spooler
        def call(x):
            handler, has_lock, is_over = logging.Handler(), threading.Event(), threading.Event()
            def hold():
                with handler.lock:
                    has_lock.set()
                    is_over.wait()
            threading.Thread(target=hold).start()
            has_lock.wait()
            if not (pid := os.fork()):
                os._exit(threading.active_count() + 10 * handler.lock.acquire(blocking=False))
            is_over.set()
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), threading.main_thread().native_id == os.getpid()
        spooler.Spool().sweep(call, x=range(3)).exception()"""
    assert results_of(slot, program) == [(11, True)] * 3


def test_short_tasks_get_leases_although_the_daemon_is_slow_to_start_them(slot):
    slow = """
import time
from spooler.daemon.running.preparation import Preparation
launch = Preparation.launch
Preparation.launch = lambda *given: time.sleep(2.1) or launch(*given)
leases._SHORT = 2
"""
    job = slot.start(changes=slow).user.submit("--array", "0-3", "--", "sh", "-c", "cat /proc/$PPID/comm")
    assert [slot.user.stdout(task).strip() for task in slot.ended(job)] == ["spool-launcher", *["spool-runner"] * 3]


HOG = "python3 -c 'x = b\"x\" * (200 << 20)'"
BUSY = "python3 -c 'import time\nx = b\"x\" * (80 << 20)\nwhile time.process_time() < 0.3: pass'"


@on_both_kinds
@pytest.mark.parametrize(
    ("command", "state", "words"),
    [
        ("echo ValueError: no >&2; exit 3", "failed", "exit code 3: ValueError: no"),
        ("kill -SEGV $$", "failed", "killed by SIGSEGV"),
        (f"{HOG}; true", "out_of_memory", "ran out of memory"),
        ("setsid sleep 600 & true", "completed", "ended 1 process that it left running"),
        ("(for _ in $(seq 30); do true & done; sleep 0.2 & sleep 0.2 & wait); true", "completed", None),
    ],
    ids=["exit code", "signal", "memory", "leftover", "children"],
)
def test_leased_task_is_told_its_own_cause_of_death_and_the_next_none(slot, command, state, words):
    tasks = slot.start().ended(slot.sweep(command, "--mem", "50M"))
    third = tasks.pop(3)
    assert third["state"] == state
    assert words in " ".join([third["reason"], *third["notes"]]) if words else not third["notes"]
    assert [(task["state"], task["notes"]) for task in tasks] == [("completed", [])] * 5


@on_both_kinds
def test_each_leased_task_has_its_own_usage(slot):
    tasks = slot.start().ended(slot.sweep(BUSY))
    usage = [task["usage"] for task in tasks]
    assert usage[3]["cpu_seconds"] >= 0.3 and 80 << 20 < usage[3]["peak_mem"] < 100 << 20
    for other in (usage[2], usage[4], usage[5]):
        assert other["cpu_seconds"] < usage[3]["cpu_seconds"] / 2 and 0 < other["peak_mem"] < 20 << 20
    assert slot.user.status(1)["usage"] == {
        "cpu_seconds": pytest.approx(sum(each["cpu_seconds"] for each in usage)),
        "peak_mem": usage[3]["peak_mem"],
    }


def test_memory_that_a_task_leaves_in_a_file_is_not_held_against_the_next(slot, request):
    left = f"/dev/shm/spooler-test-{os.getpid()}"
    request.addfinalizer(lambda: os.unlink(left))
    line = f"case {{task}} in 2) head -c 40M /dev/zero > {left};; 3) python3 -c 'x = b\"x\" * (30 << 20)';; esac"
    job = slot.start().user.submit("--array", "0-4", "--mem", "60M", "--", "sh", "-c", line)
    assert {task["state"] for task in slot.ended(job)} == {"completed"}


def test_task_that_is_refused_a_process_has_the_note_alone(slot):
    slot.spool.configure(cpus=1, limits="processes = 3")
    line = "sleep 0.1 & sleep 0.1 & wait; [ {task} != 3 ] || (sleep 0.1 & sleep 0.1 & wait); true"
    tasks = slot.start().ended(slot.user.submit("--array", "0-5", "--", "sh", "-c", line))
    assert [task["task"] for task in tasks if task["notes"]] == [3]


@on_both_kinds
def test_task_that_runs_long_becomes_an_ordinary_attempt_and_gives_the_rest_back(slot):
    line = f"grep -q '\\.{{task}}-1$' /proc/self/cgroup || {{ echo {{task}} >> {slot.ran}; exec sleep 600; }}"
    user = slot.start(lasts=0.5).user
    job = user.submit("--array", "0-999", "--", "sh", "-c", line)
    (long,) = until(slot.runs)
    until(lambda: user.ask("find", jobs=[f"{job}.{long}"])["jobs"][0]["state"] == "running")
    assert user.status(job)["tasks"] == {"completed": long, "running": 1, "queued": 999 - long}
    assert user.ctl("exec", f"{job}.{long}", "--", "printenv", "SPOOL_TASK_ID").stdout == f"{long}\n"
    user.ctl("hold", job)
    user.ctl("update", f"{job}.{long}", "--time", "1ms")
    task = until(lambda: (task := user.tasks(job)[long])["state"] not in LIVE and task)
    assert (task["state"], task["signal"]) == ("timeout", signal.SIGTERM)


def test_task_that_asks_for_a_signal_at_its_parents_death_gets_none_when_its_lease_ends(slot):
    waits = f"""
import ctypes, os, time
ctypes.CDLL(None).prctl(1, 9)
parent = os.getppid()
open("{slot.ran}-ready", "w")
while not os.path.exists("{slot.gate.path}"): time.sleep(0.02)
assert os.getppid() == parent"""
    job = slot.start().sweep(f"exec python3 -c '{waits}'")
    until(lambda: os.path.exists(f"{slot.ran}-ready"))
    slot.user.ctl("pause")
    slot.user.ctl("resume")
    slot.gate.open()
    assert {task["state"] for task in slot.ended(job)} == {"completed"}


@on_both_kinds
def test_kill_of_a_sweep_stops_the_task_that_really_runs_and_starts_no_other(slot):
    slot.user.kill(job := slot.start().held_at_task_3())
    tasks = slot.ended(job)
    assert slot.states(job) == "completed completed completed cancelled cancelled cancelled"
    assert (tasks[3]["signal"], tasks[4]["started"], slot.runs()) == (signal.SIGTERM, None, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("task", "states"),
    [
        (1, "completed completed completed completed completed completed"),
        (3, "completed completed completed cancelled completed completed"),
        (4, "completed completed completed completed cancelled completed"),
    ],
    ids=["that has ended", "that runs", "that waits"],
)
def test_kill_of_one_leased_task_touches_no_other(slot, task, states):
    job = slot.start().held_at_task_3()
    slot.user.kill(f"{job}.{task}")
    until(lambda: task != 3 or "cancelled" in slot.states(job))
    slot.gate.open()
    slot.ended(job)
    assert slot.states(job) == states and (4 in slot.runs()) == (task != 4)


@pytest.mark.parametrize(("stop", "go", "state"), [("hold", "release", "held"), ("pause", "resume", "queued")])
def test_no_leased_task_starts_after_a_hold_or_a_pause(slot, stop, go, state):
    job = slot.start().held_at_task_3()
    named = [job] * (stop == "hold")
    slot.user.ctl(stop, *named)
    slot.gate.open()
    until(lambda: slot.states(job) == f"completed completed completed completed {state} {state}")
    assert slot.runs() == [0, 1, 2, 3]
    slot.user.ctl(go, *named)
    assert {task["state"] for task in slot.ended(job)} == {"completed"}


def test_update_of_a_sweep_reaches_the_tasks_that_were_leased_and_have_not_started(slot):
    slot.user.ctl("update", job := slot.start().held_at_task_3("--mem", "100M"), "--mem", "200M")
    slot.gate.open()
    assert [task["request"]["mem"] >> 20 for task in slot.ended(job)] == [100] * 4 + [200] * 2


def test_request_is_judged_by_how_far_the_lease_has_come(slot):
    job = slot.start().held_at_task_3()
    slot.user.ctl("retry", f"{job}.2")
    assert "only a queued job" in slot.user.ctl("hold", f"{job}.3", code=1).stderr
    slot.gate.open()
    slot.user.final(job)
    assert [task["attempt"] for task in slot.user.tasks(job)] == [1, 1, 2, 1, 1, 1]


def test_requeue_reaches_the_leased_task_that_really_runs(slot):
    job = slot.start().held_at_task_3()
    slot.user.ask("requeue", jobs=[f"{job}.3"])
    until(lambda: slot.runs().count(3) == 2)
    slot.gate.open()
    slot.user.final(job)
    assert [task["attempt"] for task in slot.user.tasks(job)] == [1, 1, 1, 2, 1, 1]


def test_more_urgent_job_and_a_dependent_one_pass_a_sweep_that_is_being_leased(spool):
    sweep = spool.submit("--array", "0-999999%2", "--", "true")
    follower = spool.submit("--after", f"{sweep}.100", "--priority", "1", "--", "true")
    assert spool.final(spool.submit("--priority", "1", "--cpus", "2", "--", "true"))["state"] == "completed"
    assert spool.final(follower)["state"] == "completed"
    assert spool.status(sweep)["tasks"]["queued"]


def test_program_that_only_a_fork_can_start_still_runs(slot):
    script = write(slot.user.home / "bare", f"echo $SPOOL_TASK_ID >> {slot.ran}")
    script.chmod(0o755)
    job = slot.start().user.submit("--array", "0-5", "--", "./bare", cwd=slot.user.home)
    assert {task["state"] for task in slot.ended(job)} == {"completed"} and slot.runs() == list(range(6))


def test_leased_task_whose_program_is_missing_says_so(slot):
    programs = write(slot.user.home / "programs", "true\ntrue\ntrue\nno-such-program\ntrue\n")
    tasks = slot.start().ended(slot.user.submit("--each", programs, "--", "{}"))
    assert [task["reason"] for task in tasks[2:]] == [
        "exit code 0",
        "command not found: no-such-program",
        "exit code 0",
    ]


@on_both_kinds
@pytest.mark.parametrize("goes_on", [False, True], ids=["at once", "after the lease"])
def test_next_daemon_takes_over_a_lease(slot, goes_on):
    job = slot.start().held_at_task_3()
    launcher = process_named("spool-launcher").pid
    slot.spool.crash()
    if goes_on:
        slot.gate.open()
        until(lambda: not is_alive(launcher))
        assert slot.runs() == list(range(6))
    slot.start().gate.open()
    assert {task["state"] for task in slot.ended(job)} == {"completed"} and slot.runs() == list(range(6))


@on_both_kinds
def test_death_of_the_launcher_costs_only_the_task_that_runs(slot):
    job = slot.start().held_at_task_3()
    process_named("spool-launcher").kill()
    slot.ended(job)
    assert slot.states(job) == "completed completed completed lost completed completed"


@pytest.mark.parametrize("is_taken_over", [False, True], ids=["in the lease", "after it"])
def test_task_whose_launcher_dies_is_not_given_the_usage_of_earlier_ones(slot, is_taken_over):
    line = f"case {{task}} in 2) {BUSY};; 3) trap ': > {slot.gate.path}' TERM; echo 3 >> {slot.ran}; "
    job = slot.start().user.submit("--array", "0-3", "--", "sh", "-c", line + "sleep 600 & wait; sleep 600;; esac")
    until(slot.runs)
    if is_taken_over:  # the launcher takes over the task in order to stop it
        slot.user.kill(job, grace=600)
        until(slot.gate.path.exists)
    process_named("spool-launcher").kill()
    until(lambda: "launcher of job 1.3" in slot.spool.log())
    slot.user.kill(job, grace=0)
    *_, busy, last = (task["usage"] for task in slot.ended(job))
    assert last["cpu_seconds"] < busy["cpu_seconds"] if is_taken_over else last["cpu_seconds"] is None
    assert (last["peak_mem"] or 0) < 20 << 20


def test_task_that_dies_with_its_runner_at_a_kill_keeps_its_launcher_and_its_ending(slot):
    """A runner that is killed as it waits may still reap the task, and then cannot say how that ended."""
    job = slot.start().sweep("trap '' TERM; exec sleep 600")
    until(lambda: any(each.name() == "sleep" for each in psutil.Process().children(recursive=True)))
    runner, task = process_named("spool-runner"), process_named("sleep")
    slot.user.kill(job, grace=600)
    until(lambda: protocol.parse(slot.record(job, 3).read_bytes()).started.pid == task.pid)
    try:  # on one core, the launcher now kills both, and the task dies, before the runner gets a turn
        for priority, process in enumerate((task, runner.parent()), 1):
            process.cpu_affinity(runner.cpu_affinity()[:1])
            os.sched_setscheduler(process.pid, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(priority))
    except PermissionError:
        pytest.skip("needs real-time priority")
    slot.user.kill(job, grace=0)
    assert slot.ended(job)[3]["signal"] == signal.SIGKILL and "died" not in slot.spool.log()


def test_task_outlives_its_runner(slot):
    job = slot.start().held_at_task_3()
    runner = process_named("spool-runner")
    until(lambda: runner.status() == psutil.STATUS_SLEEPING)  # so it has reported the task's pid
    runner.kill()
    slot.gate.open()
    assert {task["state"] for task in slot.ended(job)} == {"completed"}


def test_kill_does_not_wait_for_a_runner_that_is_suspended(slot):
    job = slot.start().held_at_task_3()
    process_named("spool-runner").suspend()
    slot.user.kill(job, grace=0)
    slot.ended(job)
    assert slot.states(job) == "completed completed completed cancelled cancelled cancelled"


def cut_power(slot):
    """Leaves the records as they are, but for the boot, which is all that a restart of the machine changes in them."""
    slot.spool.crash()
    process_named("spool-launcher").kill()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for record in slot.spool.layout.records.iterdir():
        with record.open("ab") as file:
            file.write(protocol.line(boot="another"))


def remove_cgroups(spool):
    for group in spool.cgroups():
        until(lambda group=group: not text_of(group / "cgroup.procs"))
        with contextlib.suppress(FileNotFoundError):  # systemd removes a scope once it is empty
            group.rmdir()


def test_power_cut_costs_only_the_task_that_runs(slot):
    job = slot.start().held_at_task_3()
    cut_power(slot)
    remove_cgroups(slot.spool)
    slot.start().ended(job)
    assert slot.states(job) == "completed completed completed lost completed completed"


def test_status_files_that_a_power_cut_took_from_a_lease_are_written_again(slot):
    job = slot.start().held_at_task_3()
    slot.spool.crash()
    slot.gate.open()
    until(lambda: protocol.parse(slot.record(job, 1).read_bytes()).ending)
    with slot.record(job, 1).open("ab") as record:
        record.write(protocol.line(boot="another"))
    shutil.rmtree(slot.user.folder({"name": "sh", "id": job, "task": 2}))
    (slot.user.folder({"name": "sh", "id": job, "task": 3}) / "status.json").write_text("")
    assert {task["state"] for task in slot.start().ended(job)} == {"completed"}


def test_leased_task_is_not_cancelled_with_its_sweep_once_it_has_run(slot):
    first = slot.start().user.submit("--cpus", "0", "--", "test", "!", "-e", slot.ran)
    job = slot.held_at_task_3("--after", first)
    slot.user.ctl("retry", first)
    until(lambda: "cancelled" in slot.states(job))
    assert slot.states(job) == "completed completed completed running cancelled cancelled"
    slot.gate.open()
    slot.ended(job)
    assert slot.runs() == [0, 1, 2, 3]


def test_no_leased_task_runs_again_if_the_record_is_deleted(slot):
    job = slot.start().held_at_task_3()
    cut_power(slot)
    remove_cgroups(slot.spool)
    shutil.rmtree(slot.spool.layout.records)
    slot.start().ended(job)
    assert slot.states(job) == "completed lost lost lost lost lost"


@on_both_kinds
def test_rebuild_finds_the_task_that_a_lease_is_at(slot):
    job = slot.start().held_at_task_3()
    slot.spool.end()
    slot.spool.layout.ledger.unlink()
    second = slot.user.on_disk(task := {"name": "sh", "id": job, "task": 2})
    (slot.user.folder(task) / "status.json").unlink()  # as if the runner had not come to write it
    assert slot.start().states(job) == "completed completed completed running queued queued"
    slot.gate.open()
    tasks = slot.ended(job)
    assert {task["state"] for task in tasks} == {"completed"} and tasks[2] == second
    assert tasks[1]["ended"] == second["started"] and tasks[1]["usage"]["peak_mem"]


def test_rebuild_leaves_queued_the_tasks_that_a_lease_gave_back(slot):
    slot.spool.configure(cpus=2)
    line = f"echo {{task}} >> {slot.ran}; [ {{task}} -lt 2 ] || {{ {slot.gate.wait}; }}"
    job = slot.start().user.submit("--array", "0-19", "--", "sh", "-c", line)
    until(lambda: sum(task >= 2 for task in slot.runs()) == 2)
    slot.user.ctl("pause")
    slot.gate.open()
    until(lambda: "running" not in slot.states(job))
    before = slot.states(job)
    assert "queued completed" in before
    slot.spool.end()
    slot.spool.layout.ledger.unlink()
    assert slot.start().states(job) == before


@pytest.mark.parametrize("kind", ["shared"])
def test_forged_steps_reach_only_the_tasks_of_the_lease_and_free_no_slot(slot):
    slot.start().user.submit("--hold", "--", "true")
    job = slot.held_at_task_3()
    other = (bob := slot.spool.user("bob")).submit("--", "true")
    with slot.record(job, 1).open("ab") as record:  # as its owner could, through their launcher's descriptor
        record.write(protocol.line(leased=[1, 77], format=9) + b"\n[x]\n" + lease.Step(0, 10**14, 10**17).line())
        record.write(lease.Step(10**14, 1, 1).line() * 300)
    slot.user.ctl("hold", job)
    tasks = slot.user.tasks(job)
    assert slot.states(job) == "completed completed completed completed completed running"
    assert tasks[1]["started"] <= tasks[3]["started"] == tasks[3]["ended"] <= tasks[4]["ended"] < "2100"
    assert json.loads((slot.user.folder(tasks[3]) / "status.json").read_text()) == tasks[3]
    assert (slot.user.status(1)["state"], bob.status(other)["state"]) == ("held", "queued")
    slot.user.kill(job, grace=0)
    assert bob.final(other)["state"] == "completed"


def test_status_files_of_a_large_sweep_are_synced_together(slot):
    many = "from spooler.daemon.store import status_writer; vars(status_writer).update(_MANY_TASKS=2, _SYNC_EVERY=0.5)"
    slot.start(changes=many)
    slot.ended(slot.sweep())

    def unsynced():
        copy = slot.spool.layout.ledger_copies / slot.spool.ask("copy_ledger")["name"]
        with contextlib.closing(sqlite3.connect(copy)) as ledger:
            return ledger.execute("SELECT count(*) FROM tasks WHERE shelf IS NOT NULL").fetchone()[0]

    until(lambda: not unsynced())
