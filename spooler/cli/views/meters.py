"""Draws the meters of ``top``: how much of the CPUs, the memory and each GPU is used and booked."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import psutil
from rich.text import Text

from spooler.cli.views import plain, styled
from spooler.model import api
from spooler.model.text import printable
from spooler.model.units import format_size

_LEAST_WIDTH, _FULL_WIDTH, _GAP = 38, 76, 2
_FULL_BAR, _BRIEF_BAR = 20, 5


class Meter(NamedTuple):
    """One meter, with its words in full and for a narrow column."""

    label: str
    used: float
    total: float
    in_full: str
    in_brief: str
    note: str = ""
    """Why a card is passed over. In a narrow column it takes the place of the rest."""


def meters_of(load: api.MachineLoad | None, cpu_percent: float) -> list[Meter]:
    """Returns the machine's meters. Without the daemon's ``load`` they show no bookings and no cards."""
    memory = psutil.virtual_memory()
    used, total = memory.total - memory.available, memory.total
    cpus = load and "{} of {} booked".format(*load.cpus)
    booked = load and "{} of {} booked".format(*map(format_size, load.mem))
    mem_in_full = _joined(f"{format_size(used)} of {format_size(total)} used", booked)
    mem_in_brief = _joined(_part_of(used, total), load and f"{_rounded(load.mem[0])} booked")
    return [
        Meter(
            "CPUs", cpu_percent, 100, _joined(f"{cpu_percent:.0f}% busy", cpus), _joined(f"{cpu_percent:.0f}%", cpus)
        ),
        Meter("Memory", used, total, mem_in_full, mem_in_brief),
        *map(_of_card, load.cards if load else ()),
    ]


def _of_card(card: api.CardLoad) -> Meter:
    used, mem = card.used or 0, card.mem or 0
    has_size = card.used is not None and mem
    note = printable((card.note or "").removeprefix(f"GPU {card.index} is "))
    jobs = plain.listed("job", card.jobs) if card.jobs else "free"
    in_full = _joined(
        card.busy is not None and f"{card.busy}% busy",
        has_size and f"{format_size(used)} of {format_size(mem)}",
        note or jobs,
        card.name,
    )
    busy, size = "" if card.busy is None else f"{card.busy:3}% ", f"{_part_of(used, mem):>7} " if has_size else ""
    return Meter(f"GPU {card.index}", used, mem, in_full, busy + size + jobs, note)


def _joined(*parts: object) -> str:
    return printable(", ".join(str(part) for part in parts if part))


def _rounded(size: int) -> str:
    return f"{size / (1 << 30):.0f}G" if size >= 10 << 30 else format_size(size)


def _part_of(used: int, total: int) -> str:
    return f"{used / (1 << 30):.{int(total < 10 << 30)}f}/{total / (1 << 30):.0f}G"


def drawn(meters: Sequence[Meter], width: int, most_lines: int) -> list[Text]:
    """Returns the meters' lines. They stand in as many columns as keep them to ``most_lines``, if the width allows."""
    columns = max(1, min(math.ceil(len(meters) / max(1, most_lines)), (width + _GAP) // (_LEAST_WIDTH + _GAP)))
    each, label_width = (width + _GAP) // columns - _GAP, max(len(meter.label) for meter in meters)
    cells = [_cell(meter, each, label_width) for meter in meters]
    lines = [Text(" " * _GAP).join(cells[start : start + columns]) for start in range(0, len(cells), columns)]
    for line in lines:
        line.rstrip()
    return lines


def _cell(meter: Meter, width: int, label_width: int) -> Text:
    is_full = width >= _FULL_WIDTH
    cell = Text.assemble((meter.label.ljust(label_width), "bold"), " ")
    if meter.note and not is_full:
        cell.append(meter.note, "yellow")
    else:
        cell.append(styled.bar([(meter.used, "cyan")], meter.total, _FULL_BAR if is_full else _BRIEF_BAR))
        cell.append(f" {meter.in_full if is_full else meter.in_brief}")
    cell.truncate(width, overflow="ellipsis", pad=True)
    return cell
