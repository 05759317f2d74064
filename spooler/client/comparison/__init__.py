"""Makes a sweep's table of inputs against results and metrics, for the terminal, a DataFrame and a notebook alike."""

from collections.abc import Sequence

from spooler.client.comparison.means import averaged
from spooler.client.comparison.order import parse_sort, sorted_by
from spooler.client.comparison.runs import table_of
from spooler.client.comparison.table import Table
from spooler.client.job_metrics import MetricsReader
from spooler.client.result_rows import Row
from spooler.client.spool_client import SpoolClient


def compare(
    client: SpoolClient,
    rows: Sequence[Row],
    metric: Sequence[str] = (),
    sort: Sequence[str] = (),
    mean: Sequence[str] = (),
) -> Table:
    """Returns the table of these rows. The other arguments are the flags of ``spoolctl result``."""
    reader, keys = MetricsReader(client), [parse_sort(text) for text in sort]
    table = table_of(rows, reader.read)
    for note in reader.notes():
        client.warn(note)
    table = table.choosing(metric, also=[key.name for key in keys])
    return sorted_by(averaged(table, mean) if mean else table, keys)
