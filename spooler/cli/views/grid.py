"""Prints rows of styled cells in columns of given widths. It is several times faster than a table of rich's."""

from collections.abc import Collection, Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

Row = Mapping[str, Text]


def widths_of(headings: Sequence[str], rows: Sequence[Row]) -> dict[str, int]:
    """Returns the width at which nothing is cut, for each heading in turn."""
    return {heading: max(map(cell_len, (heading, *(row[heading].plain for row in rows)))) for heading in headings}


def print_grid(
    console: Console, widths: Mapping[str, int], rows: Sequence[Row], to_the_right: Collection[str], gap: int = 2
) -> None:
    """Prints the columns that ``widths`` has, under their headings. A cell that is too long ends in an ellipsis."""
    for row in ({heading: Text(heading, "bold") for heading in widths}, *rows):
        line = Text()
        for heading, width in widths.items():
            cell = row[heading].copy()
            cell.truncate(width, overflow="ellipsis")
            before = width - cell.cell_len if heading in to_the_right else 0
            line.append(" " * before).append_text(cell).append(" " * (width - cell.cell_len - before + gap))
        line.rstrip()
        console.print(line, soft_wrap=True)
