"""`--set KEY=VALUE`, laid over the keys of a sweep."""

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
_ONE_LINE = ("script", "name")


def apply_override(keys: dict[str, Any], override: str) -> Key:
    """Change `keys` in place, and return the key that was set. An empty value goes back to the default."""
    typed_key, equals, typed = override.partition("=")
    first, dot, name = typed_key.strip().partition(".")
    first = first.replace("-", "_")
    if not equals or not first:
        raise InputError(f"--set {quoted(override)}: write KEY=VALUE, such as workers=1,2,4 or params.depth=2.")
    if dot and (first not in GROUPS or not name):
        raise InputError(f"--set {typed_key}: a dot goes after params, options or env, as in params.depth=2.")
    key = (first, name) if dot else (first,)
    try:
        value = _value(typed.strip(), key)
    except yaml_text.YamlError as error:
        raise InputError(f"--set {typed_key}: {error}") from None

    if dot:
        group = dict(keys[first]) if isinstance(keys.get(first), Mapping) else {}
        keys[first] = group | {name: value} if typed.strip() else {n: v for n, v in group.items() if n != name}
        return key
    for other in _REPLACES.get(first, ()):
        keys.pop(other, None)
    if first == "device" and "gpus" in keys:
        keys["workers"] = keys.pop("gpus")
    keys[first] = value
    return key


def _value(typed: str, key: Key) -> Any:
    if not typed:
        return None
    if key[0] in _ONE_LINE:
        return typed
    if typed[0] in "[{'\"":
        value, _ = yaml_text.parse(typed if typed[0] == "{" else f"[{typed}]", key)
        # One bracketed list is the list of values, as in the file; several are each a value.
        return value if typed[0] == "{" or len(value) > 1 else value[0]
    words = [word.strip() for word in typed.split(",")]
    if all(word.isdecimal() for word in words):
        yaml_text.parse(f"[{typed}]", key)  # Refuses 1,024.
    values = [word if key[0] in yaml_text.AS_TYPED else yaml_text.scalar(word) for word in words if word]
    return values[0] if len(values) == 1 else values
