"""What `doctor` found."""

from itertools import groupby
from operator import attrgetter
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from orchestrator import quantities as words
from orchestrator.runner.doctor import CheckUp

_INDENT = (0, 0, 0, 2)


def show(check_up: CheckUp) -> None:
    """Print what `doctor` found: each node, the all-reduce timings, and the self-test if it ran."""
    console = Console(highlight=False, soft_wrap=True, markup=False)
    for node in check_up.nodes:
        _show_node(console, node)
    _show_links(console, check_up)
    if check_up.self_test:
        _show_self_test(console, check_up)


def _show_node(console: Console, node: dict[str, Any]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in node["versions"].items() if version)
    console.print(Text(f"{node['address']} ({node['hostname']})", "bold"))
    console.print(f"  {node['cpu']}: {node['cores']} cores, {words.size(node['memory_bytes'])}")
    console.print(f"  It offers {node['ray_cpus']:g} CPUs and {node['ray_gpus']} GPUs")
    console.print(f"  {versions}")
    if node["gpus"]:
        console.print(f"  GPU driver {node['gpu_driver']}. Peer to peer, a column for each GPU:")
    for index, name in enumerate(node["gpus"]):
        peers = node["peer_to_peer"][index] if node["peer_to_peer"] else "?"
        console.print(f"    {index:>2}  {peers}  {name}")


def _show_links(console: Console, check_up: CheckUp) -> None:
    for (workers, nodes, transport), rows in groupby(check_up.links, attrgetter("workers", "nodes", "transport")):
        where = "inside one node" if nodes == 1 else f"between {nodes} nodes"
        console.print(Text(f"\nAll-reduce of {workers} workers {where}, over {transport}", "bold"))
        table = Table(box=None, pad_edge=False)
        for heading in ("message", "time", "bus bandwidth"):
            table.add_column(heading, justify="right")
        for index, row in enumerate(rows):
            bandwidth = "(latency)" if index == 0 else words.bit_rate(row.bus_bytes_per_s)
            table.add_row(words.size(row.message_bytes), words.duration(row.all_reduce_s), bandwidth)
        console.print(Padding(table, _INDENT, expand=False))


def _show_self_test(console: Console, check_up: CheckUp) -> None:
    console.print(Text("\nSelf-test", "bold"))
    table = Table("", "", "expected", "got", box=None, pad_edge=False)
    for answer in check_up.self_test or ():
        mark = Text("ok", "green") if answer.ok else Text("WRONG", "red")
        table.add_row(mark, answer.name, _cell(answer.expected), _cell(answer.got))
    console.print(Padding(table, _INDENT, expand=False))


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
