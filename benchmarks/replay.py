"""Replays a workload trace through the product's own scheduler, fair share and predictor.

    python benchmarks/replay.py TRACE.swf --cpus 100 [--no-limits] [--json]
    python benchmarks/replay.py helios.csv --gpus 160

The predictor sees only the jobs that have ended by then. Waits are in seconds.
"""

import argparse
import json
import random
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from traces import read_helios, read_swf

from simulation import Arrival, Replay
from spooler.daemon.scheduling.bookings import Capacity, why_too_large
from spooler.daemon.scheduling.forecast import Forecasting, Times
from spooler.host.gpus import Card
from spooler.model.settings import Settings
from spooler.model.status import Status

LEAST_RUN = 10.0
"""Bounded slowdown counts a shorter job as this long."""


def forecast_of(job: Status, replay: Replay, with_predictions: bool) -> Times:
    simulation = replay.simulation
    predict = replay.predictor.predict if with_predictions else lambda job: None
    forecasting = Forecasting([job], simulation.situation, simulation.lanes, predict)
    for _ in forecasting.steps():
        pass
    return forecasting.of(job)


def run(replay: Replay, forecast_every: int) -> tuple[dict[int, float], dict[int, tuple[Times, Times]]]:
    """When each job starts. For some of those that wait, the forecast at their submit, and one from limits alone."""
    starts, forecasts, waiting = {}, {}, 0
    for step in replay.simulation.steps():
        starts |= {job.job.id: step.now for job in step.started}
        for job in step.arrived:
            if forecast_every and job.id not in starts and (waiting := waiting + 1) % forecast_every == 0:
                forecasts[job.id] = forecast_of(job, replay, True), forecast_of(job, replay, False)
    return starts, forecasts


def figures_of_waits(arrivals: list[Arrival], starts: dict[int, float]) -> dict[str, float]:
    waits = [(starts[arrival.job.id] - arrival.at, arrival.runs_for) for arrival in arrivals]
    return {
        "jobs": len(waits),
        "mean_wait": statistics.fmean(wait for wait, _ in waits),
        "longest_wait": max(wait for wait, _ in waits),
        "slowdown": statistics.fmean(max(1, (wait + ran) / max(ran, LEAST_RUN)) for wait, ran in waits),
    }


def figures_of_forecasts(forecasts: dict[int, tuple[Times, Times]], replay: Replay, starts: dict[int, float]) -> dict:
    """A job that got no forecast counts as having started outside its range."""
    given = {job: times for job, (times, _) in forecasts.items() if times.start is not None}
    by_limits = {job: times for job, (_, times) in forecasts.items() if times.start is not None}
    within = sum(times.earliest <= starts[job] <= times.latest for job, times in given.items())
    figures = {"jobs": len(forecasts), "given": len(given), "within_range": within / max(1, len(forecasts))}
    for name, values in {
        "wait": [starts[job] - replay.arrivals[job].at for job in forecasts],
        "width": [times.latest - times.earliest for times in given.values()],
        "error": [abs(times.start - starts[job]) for job, times in given.items()],
        "error_from_limits": [abs(times.start - starts[job]) for job, times in by_limits.items()],
    }.items():
        figures[f"median_{name}"] = statistics.median(values) if values else None
        figures[f"mean_{name}"] = statistics.fmean(values) if values else None
    return figures


def varied(arrivals: list[Arrival], seed: int) -> list[Arrival]:
    chance = random.Random(seed)
    longer = ((arrival, arrival.runs_for * chance.uniform(0.99, 1.01)) for arrival in arrivals)
    return [replace(arrival, runs_for=min(ran, arrival.job.request.time or ran)) for arrival, ran in longer]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    machine = parser.add_mutually_exclusive_group(required=True)
    machine.add_argument("--cpus", type=int, metavar="N", help="the machine's size, for an SWF file")
    machine.add_argument("--gpus", type=int, metavar="N", help="the machine's size, for the Helios file")
    parser.add_argument("--pool", help="which pool of the Helios file to take, if not the one with most jobs")
    parser.add_argument("--no-limits", action="store_true", help="leave out the users' time limits")
    parser.add_argument("--no-predictions", action="store_true", help="as with the setting scheduling.predict = false")
    parser.add_argument(
        "--forecasts", type=int, nargs="?", const=1, default=0, metavar="N", help="forecast every Nth job that waits"
    )
    parser.add_argument("--vary", type=int, metavar="SEED", help="change each run time by up to 1%%, to see the noise")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if (given.cpus or given.gpus or 0) < 1:
        parser.error("the machine's size must be at least 1")
    return given


def main() -> None:
    given = parse_arguments()
    try:
        if given.gpus is None:
            arrivals, capacity = read_swf(given.trace, not given.no_limits), Capacity(given.cpus, (), 1)
        else:  # a GPU is charged as one CPU, and the jobs book no others
            arrivals = read_helios(given.trace, given.pool)
            capacity = Capacity(given.gpus, (), 1, tuple(map(Card, range(given.gpus))))
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {given.trace}: {error}")
    if not (fitting := [arrival for arrival in arrivals if not why_too_large(arrival.job.request, capacity)]):
        sys.exit(f"{given.trace} has no job that fits the machine")
    fitting = fitting if given.vary is None else varied(fitting, given.vary)
    replay = Replay(fitting, capacity, Settings(scheduling_predict=not given.no_predictions))
    starts, forecasts = run(replay, given.forecasts)
    figures = figures_of_waits(fitting, starts) | {"too_large": len(arrivals) - len(fitting)}
    of_forecasts = {"forecasts": figures_of_forecasts(forecasts, replay, starts)} if given.forecasts else {}
    if given.json:
        print(json.dumps(figures | of_forecasts))
    else:
        figures |= {f"forecasts.{name}": value for name, value in of_forecasts.get("forecasts", {}).items()}
        print("\n".join(f"{name:<36}{'-' if value is None else round(value, 3)}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
