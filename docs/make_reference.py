"""Write docs/commands.md from the code: `python docs/make_reference.py`."""

import inspect
from pathlib import Path

import typer

import orchestrator
from orchestrator.cli.main import app

PAGE = Path(__file__).with_name("commands.md")
MADE = "<!-- Made by docs/make_reference.py. -->"
STATUS = """| Exit status | Means |
|---|---|
| 0 | Done. `oom` and `skipped` trials are results. |
| 1 | A trial failed or timed out, none succeeded, a check failed, or the work could not go on. |
| 2 | Bad input. |
| 130 | Interrupted. |"""


def commands() -> str:
    lines = [
        "# Commands and Python",
        "",
        MADE,
        "",
        "Answers go to standard output. Progress, warnings and notes go to standard error.",
        "",
        STATUS,
    ]
    said = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each.metavar or each.name.upper() for each in command.params if not each.opts[0].startswith("-")]
        lines += ["", f"## {name}", "", f"`{' '.join([name, *arguments])}`", "", inspect.cleandoc(command.help), ""]
        rows, alike = [], {}
        for each in command.params:
            if each.hidden:
                continue
            flag = ", ".join(each.opts) if each.opts[0].startswith("-") else each.metavar or each.name.upper()
            if (first := said.setdefault((flag, each.help), name)) != name:
                alike.setdefault(first, []).append(f"`{flag}`")
            else:
                value = f" {each.metavar}" if each.metavar and flag.startswith("-") else ""
                rows.append(f"| `{flag}{value}` | {each.help} |".replace(" | --", " \\| --"))
        lines += ["| | |", "|---|---|", *rows, ""] if rows else []
        lines += [f"As for `{first}`: {', '.join(flags)}." for first, flags in alike.items()]
    return "\n".join(lines).replace("\n\n\n", "\n\n").rstrip() + "\n"


def _call(name: str, value: object) -> str:
    signature = inspect.signature(value)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return f"`{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}`"


def python() -> str:
    lines = [
        "## Python",
        "",
        "All of these are in `orchestrator`. Keywords are the commands' flags, as in `allow=['numerics']`. "
        "`ray=False` is `--no-ray`.",
        "",
        "| | |",
        "|---|---|",
    ]
    for name in sorted(orchestrator.__all__, key=lambda name: (name[0].isupper(), name)):
        value = getattr(orchestrator, name)
        shown = _call(name, value) if inspect.isfunction(value) else f"`{name}`"
        text = " ".join(inspect.getdoc(value).split())
        if name in ("Context", "TorchJob", "KerasJob", "Sweep"):
            text += " See [the sweep file](sweep-file.md)." if name == "Sweep" else " See [your own job](jobs.md)."
        lines.append(f"| {shown} | {text} |")
    lines += ["", "### The methods of Results", "", "| | |", "|---|---|"]
    for name, member in vars(orchestrator.Results).items():
        if not name.startswith("_"):
            lines.append(f"| {_call(name, member) if inspect.isfunction(member) else f'`{name}`'} | {member.__doc__} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    return f"{commands()}\n{python()}"


if __name__ == "__main__":
    PAGE.write_text(page())
