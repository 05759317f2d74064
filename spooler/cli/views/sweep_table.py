"""Draws a sweep's table of inputs against results and metrics, fitted to the terminal's width."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from spooler.cli.views.grid import print_grid, widths_of
from spooler.cli.views.styled import state_cell
from spooler.client.comparison.table import Column, Role, Table, is_number
from spooler.model.states import State
from spooler.model.text import printable

_MOST_ROWS, _MOST_NAMED = 100, 8
_GAP, _LEAST_TEXT, _LONGEST_TEXT = 2, 16, 500


def print_sweep_table(table: Table, everything: bool) -> None:
    """Prints the first rows and the columns that fit, and says what it left out.

    Columns that must be shown and do not fit go on in further blocks. With ``everything``, all columns must be shown.
    """
    console, rows = Console(highlight=False), table.rows if everything else table.rows[:_MOST_ROWS]
    folded = {name for column in table.columns for name in (column.spread, column.count)}
    same = [column for column in table.columns if column.role is Role.INPUT and _is_constant(column, table.rows)]
    columns = {printable(each.name): each for each in table.columns if each.name not in folded and each not in same}
    cells = [{heading: _cell(column, row, table) for heading, column in columns.items()} for row in rows]
    numeric = {name for name, each in columns.items() if all(is_number(row.get(each.name, 0)) for row in rows)}
    widths = widths_of(list(columns), cells)
    least = {
        name: width if name in numeric else min(width, max(len(name), _LEAST_TEXT)) for name, width in widths.items()
    }
    shown = list(columns) if everything else _fitting(columns, least, console.width)
    for index, block in enumerate(_blocks(shown, columns, least, console.width)):
        if index:
            console.print()
        print_grid(console, _widened(block, least, widths, console.width), cells, numeric)
    captions = list(table.captions)
    if same:
        captions.append("every row has " + ", ".join(f"{c.name}={c.text_of(rows[0].get(c.name))[:80]}" for c in same))
    if len(rows) < len(table.rows):
        captions.append(f"{len(table.rows) - len(rows)} more rows; --sort chooses the first, and --all shows them all")
    if hidden := [name for name in columns if name not in shown]:
        more = f" and {len(hidden) - _MOST_NAMED} more" if hidden[_MOST_NAMED:] else ""
        captions.append(f"no room for {', '.join(hidden[:_MOST_NAMED])}{more}; see --metric or --all")
    for caption in captions:
        console.print(Text(printable(caption), "dim"))


def _is_constant(column: Column, rows: Sequence[Mapping[str, Any]]) -> bool:
    return len(rows) > 1 and len({repr(row.get(column.name)) for row in rows}) == 1


def _cell(column: Column, row: Mapping[str, Any], table: Table) -> Text:
    """A mean has its spread beside it, and its count too if some runs that completed lack the value."""
    value = row.get(column.name)
    if column.role is Role.STATE and isinstance(value, str):
        return state_cell(State(value))
    cell = Text(column.text_of(value)[:_LONGEST_TEXT])
    if column.spread and column.count and value is not None:
        if math.isfinite(spread := row.get(column.spread, math.nan)):
            cell.append(f" ±{spread:.0f}" if 9.95 <= spread < 1e9 or not spread else f" ±{spread:#.2g}", "dim")
        completed = next(each.name for each in table.columns if each.role is Role.STATE)
        if row[column.count] != row[completed]:
            cell.append(f" (n={row[column.count]})", "yellow")
    return cell


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _fitting(columns: Mapping[str, Column], least: Mapping[str, int], room: int) -> list[str]:
    """Returns the columns that say which run a row is, those asked for, and as many of the next as fit.

    If not even one result or metric fits beside the former, it takes as many as fill a second block.
    """
    optional = [
        name for name, each in columns.items() if each.role in (Role.VALUE, Role.ERROR) and not each.is_asked_for
    ]
    shown = set(columns) - set(optional)
    used = _span([least[name] for name in shown])
    if used + _GAP + _span([least[name] for name in optional[:2]]) > room and not any(
        column.is_asked_for for column in columns.values()
    ):
        used = _LEAST_TEXT
    for name in optional:
        if (used := used + _GAP + least[name]) > room:
            break
        shown.add(name)
    return [name for name in columns if name in shown]


def _blocks(
    shown: Sequence[str], columns: Mapping[str, Column], least: Mapping[str, int], room: int
) -> list[list[str]]:
    """Splits the columns into blocks that fit. Each starts with the task, or for means with the inputs if those fit."""
    keys = [name for name in shown if columns[name].role is Role.NUMBER]
    keys = keys or [name for name in shown if columns[name].role is Role.INPUT]
    keys = keys if _span([least[name] for name in keys]) <= room // 2 else []
    blocks = [list(keys)]
    for name in (name for name in shown if name not in keys):
        if blocks[-1] != keys and _span([least[each] for each in (*blocks[-1], name)]) > room:
            blocks.append(list(keys))
        blocks[-1].append(name)
    return blocks


def _widened(block: Sequence[str], least: Mapping[str, int], full: Mapping[str, int], room: int) -> dict[str, int]:
    """Shares the room that is left among the columns whose text is cut, starting with those that lack the least."""
    widths = {name: least[name] for name in block}
    cut = sorted((name for name in block if full[name] > least[name]), key=lambda name: full[name] - least[name])
    for index, name in enumerate(cut):
        spare = max(0, room - _span(list(widths.values()))) // (len(cut) - index)
        widths[name] = min(full[name], widths[name] + spare)
    return widths
