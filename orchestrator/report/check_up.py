"""What `doctor` found."""

from itertools import groupby

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from orchestrator.analysis import words
from orchestrator.runner.doctor import CheckUp


def show(found: CheckUp) -> None:
    console = Console(highlight=False, soft_wrap=True, markup=False)
    for node in found.nodes:
        console.print(Text(f"{node['address']} ({node['hostname']})", "bold"))
        console.print(f"  {node['cpu']}: {node['cores']} cores, {words.size(node['memory_bytes'])}")
        console.print(f"  It offers {node['ray_cpus']:g} CPUs and {node['ray_gpus']} GPUs")
        console.print("  " + ", ".join(f"{name} {version}" for name, version in node["versions"].items() if version))
        if node["gpus"]:
            console.print(f"  GPU driver {node['gpu_driver']}. Peer to peer, a column for each GPU:")
        for index, (name, peers) in enumerate(zip(node["gpus"], node["peer_to_peer"] or node["gpus"], strict=True)):
            console.print(f"    {index:>2}  {peers if node['peer_to_peer'] else '?'}  {name}")
    for (workers, nodes, transport), rows in groupby(found.links, lambda r: (r.workers, r.nodes, r.transport)):
        where = "inside one node" if nodes == 1 else f"between {nodes} nodes"
        console.print(Text(f"\nAll-reduce of {workers} workers {where}, over {transport}", "bold"))
        table = Table(box=None, pad_edge=False)
        for heading in ("message", "time", "bus bandwidth"):
            table.add_column(heading, justify="right")
        for index, row in enumerate(rows):
            rate = words.bit_rate(row.bus_bytes_per_s) if index else "(latency)"
            table.add_row(words.size(row.message_bytes), words.duration(row.all_reduce_s), rate)
        console.print(Padding(table, (0, 0, 0, 2), expand=False))
    if found.self_test:
        console.print(Text("\nSelf-test", "bold"))
        table = Table("", "", "expected", "got", box=None, pad_edge=False)
        for answer in found.self_test:
            values = (
                f"{value:.4g}" if isinstance(value, float) else str(value) for value in (answer.expected, answer.got)
            )
            table.add_row(Text("ok", "green") if answer.ok else Text("WRONG", "red"), answer.name, *values)
        console.print(Padding(table, (0, 0, 0, 2), expand=False))
