import csv
import json
import subprocess
from datetime import datetime, timedelta

from harness import until
from spooler import current
from spooler.model.status import timestamp
from spooler.model.target import Key
from terminal import Terminal


def test_results_come_with_their_inputs_as_csv_and_json_and_text_stays_text(spool, executor):
    def run(state, x):
        import numpy

        return {"x": numpy.float32(1 / x), "note": "=1+1\x1b[2J", "list": [x]}

    executor.options(chunksize=2).sweep(run, state=["-a"], x=[2, 0, 4]).exception()
    done = spool.ctl("result", 1, "--csv", code=1)
    assert list(csv.reader(done.stdout.splitlines())) == [
        ["task", "inputs.state", "x", "state", "result.x", "note", "list", "error"],
        ["0", "'-a", "2", "completed", "0.5", r"'=1+1\x1b[2J", "[2]", ""],
        ["0", "'-a", "0", "failed", "", "", "", "ZeroDivisionError: division by zero"],
        ["1", "'-a", "4", "completed", "0.25", r"'=1+1\x1b[2J", "[4]", ""],
    ]
    assert "1.0        failed: 1 of 2 calls failed" in spool.ctl("status", 1).stdout
    job = spool.submit("--each", "-", "--param", "n=1", "--", "echo", "{n}", input="a b\n$(c)\n")
    spool.final(job)
    spool.end()
    assert json.loads(spool.ctl("result", job, "--json").stdout) == [
        {"task": task, "inputs": {"each": line, "n": "1"}, "state": "completed", "result": f"1 {line}", "error": None}
        for task, line in enumerate(["a b", "$(c)"])
    ]
    assert spool.ctl("logs", job).stdout == "1 a b\n1 $(c)\n"


def test_table_keeps_what_a_command_printed_when_no_task_completed(spool):
    job = spool.submit("--array", "0-1", "--command", "echo half-{task}; exit 3")
    spool.final(job)
    assert spool.ctl("result", job, code=1).stdout.splitlines() == [
        "task,state,result,error",
        "0,failed,half-0,exit code 3",
        "1,failed,half-1,exit code 3",
    ]


def test_status_fits_80_columns_at_a_terminal_and_is_plain_when_piped(spool, gate):
    name = "[red]漢字\x1b[2J" + "long" * 20
    job = spool.submit(
        "--name", name, "--mem", "1G", "--array", "0-9", "--command", f"[ {{task}} -gt 2 ] && {gate.wait}"
    )
    spool.when(job, tasks={"queued": 5, "running": 2, "failed": 3})
    spool.when(spool.submit("--cpus", 2, "--", "true"), reason_code="cpus")
    with Terminal(spool, "status") as terminal:
        heading, waiting, sweep = terminal.ended().split("\n")
    assert heading.replace("LIKELY", "").split() == ["ID", "NAME", "STATE", "CPUS", "MEM", "TIME", "REASON"]
    assert "[red]漢" in sweep and "━" in sweep and "0/10 done, 3 failed" in sweep
    assert waiting.endswith("waiting for 2 CPUs")
    piped = spool.ctl("status").stdout
    assert "\x1b" not in piped and "long" * 20 in piped and "0/10 done, 3 failed, 2 running" in piped


def test_status_at_a_terminal_has_dates_and_ends_with_the_live_jobs(spool, gate):
    spool.when(spool.submit("--name", "runs", "--command", gate.wait), state="running")
    spool.submit("--name", "waits", "--hold", "--", "true")
    ended = [spool.final(spool.submit("--name", "long" * 20, "--mem", "1G", "--", "false")) for _ in range(3)]
    spool.end()
    days = [datetime(2020, 2, 3, 4, 5), datetime.now() - timedelta(days=2), datetime.now()]
    for job, day in zip(ended, days, strict=True):
        (spool.folder(job) / "status.json").write_text(json.dumps(job | {"submitted": timestamp(day.timestamp())}))
    with Terminal(spool, "status") as terminal:
        lines = terminal.ended().split("\n")[-8:]
    assert [line[:2].strip() for line in lines] == ["ID", "3", "4", "5", "", "ID", "2", "1"]
    assert " 2020-02-03 " in lines[1] and f" {days[1]:%a %H:%M} " in lines[2] and lines[2].endswith("exit code 1")
    with Terminal(spool, "status", columns=200) as terminal:
        assert " 2020-02-03 04:05 " in terminal.ended() and f" {days[2]:%a %b %d %H:%M} " in terminal.text()
    heading, *rows = spool.ctl("status").stdout.splitlines()
    assert heading.split() == ["ID", "NAME", "STATE", "CPUS", "MEM", "GPUS", "TIME", "REASON"]
    assert [row[0] for row in rows] == list("12345")
    spool.start()


def test_wait_shows_progress_and_the_time_left(spool, gate):
    job = spool.submit("--array", "0-999%1", "--command", f"[ {{task}} -lt 2 ] || {gate.wait}")
    with Terminal(spool, "wait", job) as terminal:
        terminal.shows("━", "2/1000, about ", " left")
        spool.kill(job, grace=0)
        assert terminal.ended().endswith("was cancelled")
        assert terminal.process.returncode == 1


def test_wait_counts_the_calls_of_a_sweep_that_is_growing(spool, executor, gate):
    held = gate.function
    executor.map(lambda number: number < 8 or held(), range(1000), chunksize="auto")
    with Terminal(spool, "wait", 1) as terminal:
        terminal.shows("━─", "10/1000 calls begun, about ", " left")
        gate.open()
        terminal.ended()
        assert terminal.process.returncode == 0


def test_top_shows_the_machine_the_queue_and_the_chosen_log(idle, gate):
    spool = idle.configure(capacity="gpus = [3]").start()
    spool.submit("--name", "[b]one", "--gpus", 1, "--command", f"printf 'first \\033[2Jlog'; {gate.wait}")
    spool.submit("--array", "0-1", "--command", f"echo task-{{task}}-log >&2; {gate.wait}")
    with Terminal(spool, "top") as terminal:
        terminal.shows("2 of 2 booked", "Memory", "GPU 3", "job 1", "[b]one", "2.0", r"first \x1b[2Jlog")
        terminal.press("\x1b[B")
        terminal.shows("task-0-log")
        spool.end()
        terminal.shows("is not running")
        terminal.press("q")
        terminal.ended()
        assert terminal.process.returncode == 0
    spool.start()


def test_plot_draws_each_task_and_names_what_it_cannot(spool, executor):
    def train(rate):
        for step in range(5):
            current.log_metrics(step=step, loss=rate**step if step != 2 else float("nan"), other=1)

    executor.sweep(train, rate=[0.5, 0.9]).result()
    drawn = spool.ctl("plot", 1).stdout
    assert "** 1.0 rate=0.5  0.0625 at step 4" in drawn and "oo 1.1 rate=0.9  0.6561 at step 4" in drawn
    assert drawn.count("*") > 30 and "\x1b" not in drawn and max(map(len, drawn.split("\n"))) == 80
    with Terminal(spool, "plot", Key(1, 1), "--metric", "other", "--log") as terminal:
        assert any("\u2801" <= character <= "\u28ff" for character in terminal.ended())
    assert "did you mean loss?" in spool.ctl("plot", 1, "--metric", "los", code=1).stderr


def test_bash_completes_commands_flags_and_job_names(spool):
    for name in ("train.sh", "tr ap$(x).sh"):
        spool.run(name, "true")
    script = f"""
        ctl={spool.spoolctl}; eval "$(_SPOOLCTL_COMPLETE=source_bash $ctl)"
        offer() {{ COMP_WORDS=(spoolctl "$@"); COMP_CWORD=$#; _spoolctl_completion $ctl; echo "${{COMPREPLY[@]}}"; }}
        offer sta; offer logs ""; offer submit --gp
    """
    offered = subprocess.check_output(["bash", "-c", script], env=spool.env, text=True)
    assert offered.split("\n") == ["status start", "2 train.sh", "--gpus --gpu-mem", ""]


def test_table_counts_the_middle_of_a_long_queue_and_json_has_every_job(spool):
    spool.ask("pause", reason="")
    for number in range(1005):
        spool.drop(f"{number}.sh", "true")
    until(lambda: any(spool.outbox.glob("*@1005")))  # the last to be dropped need not be the last to be accepted
    table = spool.ctl("status").stdout
    assert table.count(" queued ") == 100 and "\n1005 " in table and "and 905 more that wait" in table
    assert [job["id"] for job in json.loads(spool.ctl("status", "--json").stdout)] == list(range(1, 1006))


def test_plot_marks_only_whole_steps(spool, executor):
    def train(steps):
        for step in steps:
            current.log_metrics(step=step, loss=step)

    for steps, marks in (
        ([0, 1, 3], "0 1 2 3"),
        ([7], "7"),
        ([49, 2_500_049], "1000000 2000000"),
    ):
        (job := executor.submit(train, steps)).result()
        assert spool.ctl("plot", job.id).stdout.splitlines()[-2].split() == marks.split()


def test_a_logarithmic_plot_labels_small_and_large_values_truly(spool, executor):
    def train():
        for loss in (1e8, 1, 1e-8):
            current.log_metrics(loss=loss)

    executor.submit(train).result()
    lines = spool.ctl("plot", 1, "--log").stdout.splitlines()
    assert [float(line.partition("┤")[0]) for line in lines if "┤" in line] == [1e8, 1e4, 1, 1e-4, 1e-8]
