"""Teaches the predictor: from each attempt as it ends, and after a restart from the jobs in the ledger."""

import logging
from collections.abc import Iterator
from itertools import chain

from spooler.daemon.scheduling.predictor import Predictor
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.store.ledger import Ledger
from spooler.daemon.turns import in_turns
from spooler.model.states import State
from spooler.model.status import Status, seconds_of

log = logging.getLogger(__name__)

_JOBS_READ = 20_000
_TASKS_READ = 8
_PAGE = 100
_RAN_ITS_COURSE = State.COMPLETED, State.FAILED, State.TIMEOUT, State.OUT_OF_MEMORY


def learn_from(predictor: Predictor, ended: Status) -> None:
    """An attempt that was cut short tells only that the job takes at least so long, and a lost one nothing."""
    if not (ended.started and ended.ended) or ended.state is State.LOST:
        return
    seconds = seconds_of(ended.ended) - seconds_of(ended.started)
    if ended.state in _RAN_ITS_COURSE or seconds > (predictor.run_time(ended) or seconds):
        predictor.learn(ended, seconds)


async def learn_from_ledger(predictor: Predictor, store: JobStore) -> None:
    """Reads the newest jobs that have ended and the live sweeps, in turns, so that a restart does not wait for it."""
    try:
        async for job in in_turns(chain(_newest_finished(store.ledger), list(store.live.values()))):
            for ended in store.ledger.tasks_in(job.id, State, 0, _TASKS_READ) if job.tasks else [job]:
                learn_from(predictor, ended)
    except OSError as error:
        log.warning("cannot read earlier run times, so they are learnt anew: %s", error)


def _newest_finished(ledger: Ledger) -> Iterator[Status]:
    after = ledger.id_before_newest_finished(_JOBS_READ)
    while page := ledger.page(after, _PAGE, live=False, finished=True):
        yield from page
        after = page[-1].id
