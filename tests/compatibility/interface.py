"""The public interface as a flat list of promises. A release adds its own to released.txt; none is ever taken out."""

import dataclasses
import inspect

import typer

import orchestrator
from orchestrator.cli.main import app
from orchestrator.results import schema


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            takes = "switch" if getattr(option, "is_flag", False) else "value"
            yield from (f"flag {name} {flag} {takes}" for flag in option.opts if flag.startswith("-"))


def columns():
    for table, its_columns in schema.TABLES.items():
        yield from (f"column {table} {column.name} {column.type}" for column in its_columns)


def python_names():
    yield from (f"key {name}" for name in orchestrator.Sweep.model_fields)
    for name in orchestrator.__all__:
        value = getattr(orchestrator, name)
        yield f"name {name}"
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            yield from _arguments(name, value)
    for name, value in vars(orchestrator.Results).items():
        if not name.startswith("_"):
            yield f"name Results.{name}"
            yield from _arguments(f"Results.{name}", value) if inspect.isfunction(value) else ()


def _arguments(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else position
        yield f"argument {name} {each.name} {place} {'required' if each.default is each.empty else repr(each.default)}"


def json_fields(path, value):
    """Every path in the document, such as `run.curves[].points[].speedup`."""
    yield f"json {path}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_fields(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from json_fields(f"{path}[]", item)
