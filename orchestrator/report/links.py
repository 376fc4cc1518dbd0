"""The preset links."""

import json
from dataclasses import asdict

from orchestrator.quantities import duration, size
from orchestrator.report.terminal import show_grid, standard_output
from orchestrator.report.text import Grid
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.sweep.links import PRESETS


def show(as_json: bool) -> None:
    """Print the preset links, as a table or as JSON."""
    if as_json:
        links = [asdict(link) | {"measured_on": about} for link, about in PRESETS]
        print(json.dumps({"format_version": FORMAT_VERSION, "links": links}, indent=2))
        return
    rows = []
    for link, about in PRESETS:
        place = (32, 4) if link.nominal_bytes_per_s else (8, 1)
        rows.append(
            {
                "link": link.name,
                "measured on": about,
                "joins": "nodes" if link.nominal_bytes_per_s else "a node's GPUs",
                f"all-reduce of {size(1e9)}": f"{duration(link.seconds('all_reduce', 1e9, *place))} on {place[0]} GPUs",
                "error": f"{link.error:.0%}",
            }
        )
    show_grid(standard_output(), Grid.of(rows))
