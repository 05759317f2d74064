"""Asks the daemon what was used in a period. Times are seconds since the epoch, and a period excludes its end."""

import time
from datetime import date, datetime, timedelta

from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.selector import Selector

_EVERYONE = Selector()


def report(
    client: SpoolClient,
    since: float,
    until: float,
    *,
    by_name: bool = False,
    by_day: bool = False,
    where: Selector = _EVERYONE,
) -> api.UsageReport:
    """Returns a row for each user, or for each of their names. Of ``where``, only the user and the name count.

    With ``by_day`` each local day has rows of its own, and those of all days add up to the period's.
    """
    edges = [since, *(_midnights(since, min(until, time.time())) if by_day else ()), until]
    request = api.Report(edges=edges, by_name=by_name, user=where.user, mine=where.mine, name=where.name)
    return client.send(request, patience=None)


def _midnights(since: float, until: float) -> list[float]:
    """The local midnights within a period. They go by the clock, since a day may have 23 or 25 hours."""
    first = datetime.combine(date.fromtimestamp(since), datetime.min.time())
    days = min((date.fromtimestamp(until) - first.date()).days, api.MAX_REPORT_PERIODS + 1)  # the daemon refuses more
    return [at for day in range(1, days + 1) if since < (at := (first + timedelta(days=day)).timestamp()) < until]


def timeline(client: SpoolClient, since: float, until: float, most: int = 1000) -> api.Spans:
    """Returns the attempts that overlap a period: the running ones, the ``most`` longest, and the rest merged."""
    return client.send(api.Timeline(since=since, until=until, most=most))
