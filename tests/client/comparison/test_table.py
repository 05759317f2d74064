"""A sweep's table of inputs against results and metrics, from spoolctl and as a DataFrame."""

import csv
import json
import math
import sys

import pytest

from spooler import SpoolError, current
from spooler.client.comparison.direction import higher_is_better
from terminal import Terminal


@pytest.fixture
def grid(executor):
    """With lr=10 one seed diverges, and with lr=0.5 one fails. ``acc`` is logged at fewer steps than ``loss``."""

    def train(lr, seed):
        for step, loss in enumerate([4 * lr, seed * lr, math.nan if (lr, seed) == (10, 2) else 3 * lr + seed]):
            current.log_metrics(step=step * 10, loss=loss, norm=step, **({"acc": seed / 10 - step} if step < 2 else {}))
            if (lr, seed, step) == (0.5, 1, 1):
                raise ValueError("bad batch")
        return {"size": seed, "loss": -1}

    sweep = executor.sweep(train, lr=[10, 2, 0.5], seed=[1, 2])
    sweep.exception()
    return sweep


def rows_of(spool, *words, code=1):
    return json.loads(spool.ctl("result", 1, "--json", *words, code=code).stdout)


def test_each_task_has_its_final_and_best_metrics_and_pipes_get_them_only_on_request(spool, grid):
    rows = rows_of(spool, "--all")
    assert rows[0] == {
        "task": 0,
        "lr": 10,
        "seed": 1,
        "state": "completed",
        "size": 1,
        "result.loss": -1,
        "step": 20,
        "loss": 31,
        "loss.min": 10,
        "norm": 2,
        "acc": -0.9,
        "acc.max": 0.1,
        "error": None,
    }
    assert (rows[1]["loss"], rows[1]["loss.min"]) == ("nan", 20)
    assert [rows[4][key] for key in ("state", "step", "error")] == ["failed", 10, "ValueError: bad batch"]
    assert spool.ctl("result", 1, code=1).stdout.startswith("task,lr,seed,state,size,loss,error\n")
    chosen = spool.ctl("result", 1, "--metric", "norm", "--metric", "loss.min.step", code=1).stdout.splitlines()
    assert chosen[:2] == ["task,lr,seed,state,norm,norm.min,norm.max,loss.min.step,error", "0,10,1,completed,2,0,2,10,"]
    assert "did you mean loss.max?" in spool.ctl("result", 1, "--metric", "loss.mx", code=1).stderr


def test_sort_puts_the_best_first_and_nan_last(spool, grid):
    def order(*keys):
        return [row["task"] for row in rows_of(spool, *(f"--sort={key}" for key in keys))]

    assert order("loss") == [4, 5, 2, 3, 0, 1]
    assert order("loss:desc") == [0, 3, 2, 5, 4, 1]
    assert order("acc.max", "lr") == [5, 3, 1, 4, 2, 0]
    assert order("loss.max") == [4, 5, 2, 3, 0, 1]
    assert order("size:desc") == [1, 3, 5, 0, 2, 4]


def test_mean_counts_only_completed_runs_and_does_not_hide_a_nan(spool, grid):
    rows = rows_of(spool, "--mean", "seed", "--metric", "loss", "--sort", "loss")
    assert [list(row.values())[:6] for row in rows] == [
        [0.5, 1, 2, 3.5, None, 1],
        [2, 2, 2, 7.5, pytest.approx(0.5**0.5), 2],
        [10, 2, 2, "nan", "nan", 2],
    ]
    assert list(rows[0])[:7] == ["lr", "completed", "total", "loss", "loss.std", "loss.n", "loss.min"]
    assert "did you mean seed?" in spool.ctl("result", 1, "--mean", "seeds", code=1).stderr
    with Terminal(spool, "result", 1, "--mean", "seed", "--metric", "loss", "--sort", "loss.min") as terminal:
        lines = terminal.ended().split("\n")
    assert lines[0].split() == ["lr", "completed", "total", "loss", "loss.min"]
    assert lines[2].split() == ["2", "2", "2", "7.500", "±0.71", "3", "±1.4"]
    assert lines[5] == "sorted by loss.min, lowest first"


def test_dataframe_has_the_columns_and_values_of_the_table(spool, grid, monkeypatch):
    frame = grid.to_dataframe()
    assert list(frame.columns) == list(rows_of(spool, "--all")[0])
    assert frame["loss.min"].tolist() == [10, 20, 2, 4, 0.5, 1] and frame["loss"].dtype == float
    assert grid.to_dataframe(mean="seed", sort="loss")["lr"].tolist() == [0.5, 2, 10]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(SpoolError, match=r"pandas is not installed; run .*\[pandas\]"):
        grid.to_dataframe()


def test_a_commands_inputs_sort_as_numbers_and_stay_as_written(spool, executor):
    line = """echo noise; echo '{"acc": 5}'"""
    params = ("--param", "lr=10,1e-3,2", "--param", "v=1.10,1.1", "--param", "f=run10,run9")
    spool.final(spool.submit(*params, "--command", line))
    rows = list(csv.DictReader(spool.ctl("result", 1, "--sort", "f", "--sort", "lr").stdout.splitlines()))
    assert [(row["f"], row["lr"], row["acc"]) for row in rows[:6:2]] == [
        ("run9", lr, "5") for lr in ("1e-3", "2", "10")
    ]
    frame = executor.job(1).to_dataframe(mean="f")
    assert frame[["lr", "v", "acc"]].values.tolist()[2:4] == [[0.001, "1.10", 5], [0.001, "1.1", 5]]


def test_a_printed_number_counts_in_the_mean_however_a_language_spells_it(spool):
    spool.final(spool.submit("--param", "v=NaN,-nan,Infinity,1e-120,2.5e+100,12e345", "--", "echo", "{v}"))
    found = [row["result"] for row in rows_of(spool, "--all", code=0)]
    assert found == ["nan", "nan", "inf", 1e-120, 2.5e100, "12e345"]
    (mean,) = rows_of(spool, "--mean", "v", code=0)
    assert (mean["result"], mean["result.n"]) == ("nan", 5)


def test_a_retried_task_shows_its_attempt_and_an_unfinished_one_is_in_no_mean(spool, gate):
    log = "from spooler import current; import os; current.log_metrics(step=0, loss=int(os.environ['SPOOL_ATTEMPT']))"
    rest = f"if [ {{task}} = 0 ]; then [ $SPOOL_ATTEMPT = 2 ]; else {gate.wait}; fi"
    spool.submit("--array", "0-1", "--command", f'{sys.executable} -c "{log}"; {rest}')
    spool.when(1, tasks={"failed": 1, "running": 1})
    spool.ctl("retry", "--failed", 1)
    spool.when(1, tasks={"completed": 1, "running": 1})
    first, second = rows_of(spool, "--all")
    assert (first["attempt"], first["loss"], first["loss.min"], second["state"]) == (2, 2, 2, "running")
    (mean,) = rows_of(spool, "--mean", "task")
    assert (mean["completed"], mean["total"], mean["loss"]) == (1, 2, 2)


def test_a_wide_and_long_table_fits_the_terminal_and_says_what_it_left_out(spool, executor):
    def run(n, text, data):
        return {"[b]\x1b[2J": "=1+1", **{f"value{index}": n / 7 for index in range(20)}}

    executor.options(chunksize=60).sweep(run, n=range(60), text=["[red]\x1b[2J", "漢" * 80], data=["all"]).result()
    with Terminal(spool, "result", 1, lines=120) as terminal:
        lines = terminal.ended().split("\n")
    assert lines[0].split()[:5] == ["task", "n", "text", "state", "value0"]
    assert r"[red]\x1b[2J" in lines[1] and "漢…" in lines[2] and lines[101] == "every row has data=all"
    assert lines[102].startswith("20 more rows") and lines[103].startswith("no room for value")
    with Terminal(spool, "result", 1, "--all", "--mean", "n") as terminal:
        assert all(f"value{index}" in terminal.ended() for index in range(20))
    assert r",'=1+1" in spool.ctl("result", 1, "--all").stdout


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("loss val/loss_epoch top5_err valRMSE logloss", False),
        ("acc val_acc1 eval/F1 mAP50 mIoU testAccuracy r2", True),
        ("lr epoch accumulate neg_mean_squared_error reward_loss", None),
    ],
)
def test_only_a_well_known_name_says_which_way_is_best(names, expected):
    assert {higher_is_better(name) for name in names.split()} == {expected}
