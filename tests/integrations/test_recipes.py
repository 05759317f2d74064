"""Each recipe runs from the page's own text, with the real library. `make test-slurm` installs those."""

import importlib.util
import shlex
import sys

import pytest

import manual
from harness import REPOSITORY, loopback_only, text_of, until, write

pytestmark = pytest.mark.timeout(400)


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}; run make test-slurm")


def recipe(heading):
    return (REPOSITORY / "docs/guides/recipes.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


@needs("torch")
def test_torchrun_runs_and_goes_on_from_the_step_of_a_stop(spool):
    text = recipe("PyTorch with torchrun").replace("-- torchrun", f"-- {shlex.join(loopback_only())} torchrun")
    manual.run_sessions(spool, text)
    assert (spool.folder(1) / "metrics.csv").read_text().splitlines()[-1].startswith("49,")

    def rows():
        return text_of(spool.folder(2) / "metrics.csv").splitlines()[1:]

    def stop_after(count):
        until(lambda: len(rows()) > count, timeout=150)
        spool.kill(2)
        until(lambda: spool.status(2)["ended"], timeout=100)
        return rows()

    torchrun = *loopback_only(), sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    spool.submit("--cpus", 2, "--grace", "90s", "--", *torchrun, "--nproc-per-node=2", "ddp.py", 1_000_000)
    first = stop_after(2)
    spool.ctl("retry", 2)
    both = stop_after(len(first))
    assert both[: len(first)] == first and [int(row.split(",")[0]) for row in both] == list(range(len(both)))


@needs("lightning")
def test_lightning(spool):
    manual.run_sessions(spool, recipe("Lightning"))
    assert len(list(spool.folder(1).glob("checkpoints/Model-*/*.ckpt"))) == 1


@needs("hydra")
def test_hydra_tasks_each_have_their_folder_and_get_a_warning_without_one(spool):
    assert "Hydra" not in manual.run_sessions(spool, recipe("Hydra"))
    said = spool.ctl("submit", "--hold", "--param", "lr=1,2", "--", "python3", "app.py", "lr={lr}").stderr
    assert "give it the argument hydra.run.dir=outputs/{id}/{task}" in said


@needs("optuna")
def test_optuna(spool):
    manual.run_sessions(spool, recipe("Optuna"))
    assert spool.status(1)["state"] == "completed"


@needs("sklearn")
def test_scikit_learn(idle):
    manual.run_sessions(idle, recipe("scikit-learn"))
    assert not list(idle.outbox.glob("*@*")) and 1 < idle.submit("--", "true") <= 31


SEARCH = """
import joblib, numpy, pandas, scipy.sparse, spooler.integrations.joblib
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

class Scale(TransformerMixin, BaseEstimator):
    def fit(self, X, y):
        return self

    def transform(self, X):
        return X * 2

X, y = make_classification(300, random_state=0)
model = make_pipeline(Scale(), RandomForestClassifier(3, random_state=0, n_jobs=2))
grid = {"randomforestclassifier__max_depth": [1, 2, 5]}
for data in (X, pandas.DataFrame(X), scipy.sparse.csr_array(X)):
    found = []
    for backend in ("sequential", "spooler"):
        with joblib.parallel_config(backend=backend, max_nbytes=1000):
            results = GridSearchCV(model, grid, cv=3, refit=False, error_score="raise").fit(data, y).cv_results_
        found.append([results[f"split{fold}_test_score"].tolist() for fold in range(3)])
    assert found[0] == found[1], found
"""


@needs("sklearn")
def test_grid_search_scores_equal_the_sequential_ones_for_arrays_tables_and_sparse_data(spool):
    assert spool.python(write(spool.scratch / "search.py", SEARCH)).stderr == ""
    assert spool.submit("--", "true") > 3
