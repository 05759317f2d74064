"""``sinfo``: shows how busy the machine is, as one partition with one node."""

import os
import sys
import time

from spooler.model.errors import SpoolError, quote
from spooler.model.slurm_job import PARTITION
from spooler.slurm import command_line, hostlist
from spooler.slurm.columns import Field, Format
from spooler.slurm.command_line import Flag, Given
from spooler.slurm.node import Node
from spooler.slurm.spool import open_client
from spooler.slurm.values import NULL, node_name, short_duration

_FLAGS = (
    Flag("format", "o", "FORMAT", "the columns, as in '%P %c %m %G'"),
    Flag("Format", "O", "FIELDS", "the columns by name, as in nodehost,cpusstate,gresused"),
    Flag("Node", "N", help="the node first"),
    Flag("long", "l", help="more columns"),
    Flag("summarize", "s", help="count the nodes by state"),
    Flag("list-reasons", "R", help="why no job can start, if that is so"),
    Flag("states", "t", "STATES", "only if the node is in one of these states, such as idle,mix"),
    Flag("partition", "p", "NAMES", f"only if {PARTITION} is among these"),
    Flag("nodes", "n", "NODES", "only if this machine is among these"),
    Flag("noheader", "h", help="no header"),
    *(Flag("all", "a"), Flag("exact", "e"), Flag("clusters", "M", "NAMES"), Flag("local"), Flag("sort", "S", "ORDER")),
)
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}
_OTHER_STATES = ("idle", "down", "comp", "completing", "fail", "future", "maint", "resv", "reserved", "unk", "unknown")


def main(argv: list[str]) -> int:
    if (given := command_line.parse(argv, "sinfo [OPTION]...", _FLAGS)) is None:
        return 0
    layout = Format.long(given["Format"], _FIELDS) if "Format" in given else Format.short(_format(given), _FIELDS)
    node = Node.of(open_client())
    nodes = [node] if _is_selected(node, given) else []
    if "long" in given and "noheader" not in given:
        print(time.ctime())
    sys.stdout.writelines(layout.lines(nodes, with_header="noheader" not in given))
    return 0


def _format(given: Given) -> str:
    width = max(len("NODELIST"), len(node_name())) + 1
    if "format" in given:
        return given["format"]
    if "list-reasons" in given:
        return "%40E %N"
    if "summarize" in given:
        return "%9P %.5a %.10l %.16F %N"
    if "Node" in given:
        return f"%{width}N %.6D %.9P " + ("%.11T %4c %.6m %20E" if "long" in given else "%6t")
    if "long" in given:
        return "%9P %.5a %.10l %.6D %.11T %N"
    return os.environ.get("SINFO_FORMAT") or "%9P %.5a %.10l %.6D %.6t %N"


def _is_selected(node: Node, given: Given) -> bool:
    states = {word.lower() for word in given.items_of("states")}
    if unknown := states - {*_SHORT_STATES, *_SHORT_STATES.values(), *_OTHER_STATES, "all"}:
        raise SpoolError(f"the node state {quote(min(unknown))} is not supported")
    own = {"all", node.state, _SHORT_STATES.get(node.state), "drain" if node.state == "draining" else None}
    return (
        (not states or bool(states & own))
        and PARTITION in (given.items_of("partition") or [PARTITION])
        and ("nodes" not in given or node_name() in hostlist.expand(given["nodes"]))
        and ("list-reasons" not in given or bool(node.reason))
    )


def _cpus_by_state(node: Node) -> str:
    if not node.load:
        return "N/A"
    booked, total = node.load.cpus
    free = max(0, total - booked)
    return f"{booked}/0/{free}/{total}" if node.reason else f"{booked}/{free}/0/{total}"


def _nodes_by_state(node: Node) -> str:
    return {"idle": "0/1/0/1", "down": "0/0/1/1", "drained": "0/0/1/1"}.get(node.state, "1/0/0/1")


def _time_limit(seconds: float | None, if_none: str) -> str:
    return short_duration(seconds) if seconds else if_none


_FIELDS: list[Field[Node]] = [
    Field("P", "Partition", "PARTITION", lambda node: f"{PARTITION}*"),
    Field("R", "PartitionName", "PARTITION", lambda node: PARTITION),
    Field("a", "Available", "AVAIL", lambda node: "up" if node.load else "down"),
    Field("l", "Time", "TIMELIMIT", lambda node: _time_limit(node.load.max_time, "infinite") if node.load else "n/a"),
    Field(
        "L",
        "DefaultTime",
        "DEFAULTTIME",
        lambda node: _time_limit(node.load.default_time if node.load else None, "n/a"),
    ),
    Field("D", "Nodes", "NODES", lambda node: 1),
    Field("A", "NodeAI", "NODES(A/I)", lambda node: _nodes_by_state(node)[:3]),
    Field("F", "NodeAIOT", "NODES(A/I/O/T)", _nodes_by_state),
    Field("N", "NodeList", "NODELIST", lambda node: node_name()),
    Field("n", "NodeHost", "HOSTNAMES", lambda node: node_name()),
    Field("t", "StateCompact", "STATE", lambda node: _SHORT_STATES.get(node.state, node.state)),
    Field("T", "StateLong", "STATE", lambda node: node.state),
    Field("E", "Reason", "REASON", lambda node: node.reason or "none", is_users_text=True),
    Field("c", "CPUs", "CPUS", Node.cpus),
    Field("C", "CPUsState", "CPUS(A/I/O/T)", _cpus_by_state),
    Field("O", "CPUsLoad", "CPU_LOAD", lambda node: f"{os.getloadavg()[0]:.2f}"),
    Field("m", "Memory", "MEMORY", Node.megabytes),
    Field("", "AllocMem", "ALLOCMEM", lambda node: node.megabytes(booked=True)),
    Field("e", "FreeMem", "FREE_MEM", lambda node: os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20),
    Field("G", "Gres", "GRES", Node.gres),
    Field("", "GresUsed", "GRES_USED", lambda node: node.gres(booked=True)),
    Field("f", "Features", "AVAIL_FEATURES", lambda node: NULL),
]
