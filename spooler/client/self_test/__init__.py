"""Implements ``spoolctl doctor --self-test``, which runs real jobs to prove each limit that ``doctor`` lists.

It has no rights of its own: its jobs are ordinary drops, and it kills and cleans them with ordinary requests.
"""

from collections.abc import Iterator

from spooler.client.self_test import gpus, limits
from spooler.client.self_test.account import give_up_root
from spooler.client.self_test.jobs import Runner, signals_deferred
from spooler.client.self_test.results import Outcome, Result
from spooler.client.spool_client import SpoolClient

__all__ = ["Outcome", "Result", "run"]


def run(client: SpoolClient) -> Iterator[Result]:
    """Yields the result of each check as it ends. Whenever it yields, it has no job in the spool.

    If root calls this on a shared spool, the process becomes an ordinary user for good.
    """
    give_up_root(client)
    with signals_deferred() as check_for_signal:
        runner = Runner(client, check_for_signal)
        yield from limits.check_all(runner)
        yield from gpus.check_all(runner)
