"""Which runs a chart's axis leaves out."""

import math

from spooler.web.views.curves import Run, range_without_diverged


def axis(name, **runs):
    return range_without_diverged(name, [Run(label, 0, {name: list(enumerate(ys))}) for label, ys in runs.items()])


def test_diverged_runs_go_off_the_scale_the_furthest_first():
    runs = {"a": [3, 1], "b": [3, 2], "c": [5, 2], "far": [3, 90], "furthest": [3, 1e9, math.inf], "nan": [math.nan]}
    assert axis("val_loss", **runs) == ([0.8, 5.2], ["furthest", "far"])
    assert axis("reward", a=[0, 20], b=[0, 10], c=[0, -900]) == ([-1, 21], ["c"])


def test_axis_keeps_the_best_run_a_lone_run_and_all_of_a_metric_with_no_known_good_end():
    assert axis("accuracy", a=[0.1, 0.11], b=[0.1, 0.12], best=[0.1, 0.9]) == (None, [])
    assert axis("loss", a=[900, 2, 1]) == axis("loss", a=[1], b=[1], c=[9]) == (None, [])
    assert axis("speed", a=[3, 1], b=[3, 2], c=[3, 900]) == (None, [])
