"""Applies `--set KEY=VALUE` to the keys of a sweep."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import InputError
from orchestrator.spec.point import GROUPS
from orchestrator.sweep import yaml_text
from orchestrator.sweep.values import Key, quoted

_REPLACES = {
    "workers": ("gpus",),
    "gpus": ("workers", "device"),
    "workload": ("script",),
    "script": ("workload",),
}
"""Setting a key removes these from the file, since they could not stand beside it."""
_NEVER_LISTS = ("script", "name")


def apply_override(keys: dict[str, Any], override: str) -> Key:
    """Change `keys` in place, and return the key that was set. An empty value restores the default."""
    typed_key, equals, typed_value = override.partition("=")
    typed_value = typed_value.strip()
    top_key, dot, name = typed_key.strip().partition(".")
    top_key = top_key.replace("-", "_")
    if not equals or not top_key:
        raise InputError(f"--set {quoted(override)}: write KEY=VALUE, such as workers=1,2,4 or params.depth=2.")
    if dot and (top_key not in GROUPS or not name):
        raise InputError(f"--set {typed_key}: a dot goes after params, options or env, as in params.depth=2.")

    key = (top_key, name) if dot else (top_key,)
    try:
        value = _parse_value(typed_value, key)
    except yaml_text.YamlError as error:
        raise InputError(f"--set {typed_key}: {error}") from None

    if not dot:
        _set_top_key(keys, top_key, value)
        return key
    group = dict(keys[top_key]) if isinstance(keys.get(top_key), Mapping) else {}
    if typed_value:
        group[name] = value
    else:
        group.pop(name, None)
    keys[top_key] = group
    return key


def _set_top_key(keys: dict[str, Any], name: str, value: Any) -> None:
    for replaced in _REPLACES.get(name, ()):
        keys.pop(replaced, None)
    if name == "device" and "gpus" in keys:  # The counts stay, on the new device.
        keys["workers"] = keys.pop("gpus")
    keys[name] = value


def _parse_value(typed: str, key: Key) -> Any:
    """Read a value as YAML if it starts with a bracket or a quote, and otherwise as words between commas."""
    if not typed:
        return None
    if key[0] in _NEVER_LISTS:
        return typed
    if typed[0] == "{":
        return yaml_text.parse(typed, key).value
    if typed[0] in "['\"":
        values = yaml_text.parse(f"[{typed}]", key).value
        # One bracketed list is the list of values, as in the file; several are each a value.
        return values if len(values) > 1 else values[0]

    words = [word.strip() for word in typed.split(",")]
    if all(word.isdecimal() for word in words):
        yaml_text.parse(f"[{typed}]", key)  # This refuses 1,024.
    values = [word for word in words if word]
    if key[0] not in yaml_text.TEXT_KEYS:
        values = [yaml_text.scalar(word) for word in values]
    return values[0] if len(values) == 1 else values
