"""Fill in the tables of docs/sweep-file.md from the code: `python docs/make_sweep_file.py`."""

import json
import re
from pathlib import Path

from orchestrator.backends import BACKENDS, OPTIONS
from orchestrator.sweep.model import KEYS, Sweep

PAGE = Path(__file__).with_name("sweep-file.md")


def key_table(keys: tuple[str, ...]) -> list[str]:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key in keys:
        field = Sweep.model_fields[key]
        default = field.default[0] if isinstance(field.default, tuple) and field.default else field.default
        shown = "" if default in ((), {}, None) or key == "name" else f"`{json.dumps(default).strip(chr(34))}`"
        lines.append(f"| `{key}` | {shown.replace('.0`', '`')} | {' '.join(field.description.split())} |")
    return lines


def option_table() -> list[str]:
    lines = ["| Option | Values | Backends | Meaning |", "|---|---|---|---|"]
    for name, option in OPTIONS.items():
        if isinstance(option.values, tuple):
            values = ", ".join(f"`{str(value).lower()}`" for value in option.values)
        else:
            values = "a whole number" if option.values is int else "a number"
        owners = [f"`{backend}`" for backend in BACKENDS if name in BACKENDS[backend].options]
        lines.append(
            f"| `{name}` | {values} | {'all' if len(owners) == len(BACKENDS) else ', '.join(owners)} | {option.doc} |"
        )
    return lines


def page() -> str:
    single = KEYS.index("name")
    tables = {
        "swept keys": key_table(KEYS[:single]),
        "single keys": key_table(KEYS[single : KEYS.index("gpus")]),
        "options": option_table(),
    }
    return re.sub(
        r"(<!-- Made by docs/make_sweep_file\.py: ([\w ]+) -->\n\n)(?:\|.*\n)*",
        lambda match: match[1] + "\n".join(tables[match[2]]) + "\n",
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
