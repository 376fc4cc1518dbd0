"""Finds the literals of syntax trees that are secrets, or that hold one."""

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from orchestrator.secrets.bindings import Bindings, name_of, text_of
from orchestrator.secrets.looks import random_parts
from orchestrator.secrets.marks import SHORTEST_SOUGHT
from orchestrator.secrets.names import Hint, fits, hint_of, is_beside_a_secret, names_checksum
from orchestrator.secrets.settings import in_settings

Hinted = tuple[Hint, ast.expr]

MOST_FORKS = 3
_STAND_IN = re.compile(r"placeholder(\d{6})")
_LOOKS_UP = ("get", "getenv", "pop", "setdefault", "getattr")
_PASSES_ON = re.compile(r"str|bytes|join|format|dedent|fromhex|\w*b\d\d(de|en)code|Secret\w*|Field|Option|Argument")
_FIELD = re.compile(r"%(?:\(\w+\))?[sr]|\{\w*\}")


@dataclass
class LiteralSecrets:
    """Holds the secrets in one string expression or number. With `is_whole`, all of it is secret."""

    is_whole: bool = False
    values: set[str] = field(default_factory=set)


def secret_literals(trees: Sequence[ast.AST]) -> dict[ast.expr, LiteralSecrets]:
    """Return the literals that are secrets or hold one.

    Each string is first judged by its own text. Then every expression that stands where a secret belongs is followed
    back, through variables and calls, to the literals that reach it.
    """
    bindings = Bindings(trees)
    literals: dict[ast.expr, LiteralSecrets] = defaultdict(LiteralSecrets)
    suspects = list(bindings.hinted)
    for name, value in bindings.named:
        hint = hint_of(name)
        if hint:
            suspects.append((hint, value))

    checksums = {value for name, value in bindings.named if names_checksum(name)}
    for tree in trees:
        for string in _strings(tree):
            values, put_in = _in_string(_parts(string))
            suspects += [(Hint.TOKEN, expression) for expression in put_in]
            if string not in checksums:
                for text in _texts(string):
                    values.update(random_parts(text))
            if values:
                literals[string].values |= values
        suspects += _put_into_templates(tree)

    for node, secrets in _follow(suspects, bindings):
        literals[node].is_whole = True
        literals[node].values.update(secrets)
    return literals


def _put_into_templates(tree: ast.AST) -> Iterator[Hinted]:
    """Yield the expressions that `%` or `format` puts where a secret goes, as in `"token=%s" % value`."""
    for node in ast.walk(tree):
        parts = _filled_in(node)
        if parts:
            _, put_in = _in_string(parts)
            for expression in put_in:
                yield Hint.TOKEN, expression


def _follow(suspects: Sequence[Hinted], bindings: Bindings) -> Iterator[tuple[ast.expr, list[str]]]:
    """Trace each suspect expression back to its literals. Yield those that are secrets, with the secret texts.

    A name that is given several values is a fork, at which most ways are wrong. A few forks lead to every string of a
    large program, so beyond `MOST_FORKS` a literal counts only if it does not look like a word or a name.
    """
    waiting = [(hint, node, 0) for hint, node in suspects]
    fewest_forks: dict[Hinted, int] = {}
    while waiting:
        hint, node, forks = waiting.pop()
        if forks > MOST_FORKS:
            hint, forks = Hint.KEY, MOST_FORKS + 1
        if forks >= fewest_forks.get((hint, node), math.inf):
            continue
        fewest_forks[hint, node] = forks
        origins = _origins(hint, node, bindings)
        forks += isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and len(origins) > 1
        waiting += [(inherited, origin, forks) for inherited, origin in origins]
        secrets = [text for text in _texts(node) if fits(hint, text)]
        if secrets:
            yield node, secrets


def _in_string(parts: Sequence[ast.expr]) -> tuple[set[str], list[ast.expr]]:
    """Return the secrets that a string spells out, and the expressions that it puts where a secret goes."""
    # Each expression is spelled as a numbered stand-in, so that the rules for text can say whether it is a secret.
    text = "".join(text_of(part) if _is_text(part) else f"placeholder{n:06}" for n, part in enumerate(parts))
    values = set()
    put_in = []
    for value in in_settings(text, prose=True, by_look=False):
        if numbers := _STAND_IN.findall(value):
            put_in += [parts[int(n)] for n in numbers if int(n) < len(parts)]
            values |= {piece for piece in _STAND_IN.split(value)[::2] if len(piece) >= SHORTEST_SOUGHT}
        else:
            values.add(value)
    return values, put_in


def _origins(hint: Hint, node: ast.expr, bindings: Bindings) -> list[Hinted]:
    """Return the expressions that this one takes its value from, each with the hint that it inherits."""
    match node:
        case ast.Tuple([user, password]):
            return [(Hint.KEY, user), (hint, password)]
        case ast.Call():
            return _origins_of_call(hint, node, bindings)
    return [(hint, origin) for origin in _plain_origins(node, bindings)]


def _plain_origins(node: ast.expr, bindings: Bindings) -> Sequence[ast.expr]:
    """Return the expressions that a variable, attribute, operator or container takes its value from."""
    match node:
        case ast.Name():
            return bindings.of_variable(node)
        case ast.Subscript(value, key) if not text_of(key):
            return [value]
        case ast.Attribute() | ast.Subscript():
            return bindings.of_member(name_of(node))
        case ast.JoinedStr() | ast.BinOp(op=ast.Add()):
            return [part for part in _parts(node) if not _is_text(part)]
        case ast.BinOp(left, ast.Mod(), right) | ast.IfExp(body=left, orelse=right):
            return [left, right]
        case ast.BoolOp(values=items) | ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return items
        case ast.Dict(keys, values):
            return [value for key, value in zip(keys, values, strict=True) if not is_beside_a_secret(text_of(key))]
        case ast.NamedExpr(value=value) | ast.Starred(value) | ast.Await(value) | ast.Lambda(body=value):
            return [value]
    return []


def _origins_of_call(hint: Hint, call: ast.Call, bindings: Bindings) -> list[Hinted]:
    """Return where a call's result may come from: a default, what it looks up, or its arguments."""
    called = name_of(call.func)
    origins = [keyword.value for keyword in call.keywords if keyword.arg in ("default", "default_factory", "fallback")]
    if called in _LOOKS_UP:
        arguments = call.args[1:] if called == "getattr" else call.args
        key, *defaults = arguments or [call]
        return [(hint, origin) for origin in (*origins, *defaults[-1:], *bindings.of_member(text_of(key)))]
    if isinstance(call.func, ast.Attribute) and hasattr(str, called):
        origins.append(call.func.value)
    origins += bindings.of_member(called)  # What a function of the user's returns.
    # Most functions are told where to get the secret, or what to ask for.
    passed = hint if _PASSES_ON.fullmatch(called) else Hint.KEY
    return [(hint, origin) for origin in origins] + [(passed, argument) for argument in call.args]


def _texts(node: ast.expr) -> list[str]:
    """Return an expression's literal text, split wherever a value is put in. An integer of 4+ digits counts."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return [str(node.value)] if 1000 <= node.value < 10**100 else []
    texts = [""]
    for part in _parts(node):
        if _is_text(part):
            texts[-1] += text_of(part)
        else:
            texts.append("")
    return texts


def _strings(tree: ast.AST) -> Iterator[ast.expr]:
    """Yield each string expression, with a sum of strings or an f-string as one."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.expr) and any(map(_is_text, parts := _parts(node))):
            yield node
            waiting += [part for part in parts if not _is_text(part)]
        else:
            waiting += ast.iter_child_nodes(node)


def _parts(string: ast.expr) -> list[ast.expr]:
    """Flatten a `+` concatenation or an f-string into its operands, in order. Any other node is its only part."""
    parts, waiting = [], [string]
    while waiting:
        match node := waiting.pop():
            case ast.BinOp(left, ast.Add(), right):
                waiting += [right, left]
            case ast.JoinedStr(values):
                waiting += reversed(values)
            case ast.FormattedValue(value):
                parts.append(value)
            case _:
                parts.append(node)
    return parts


def _filled_in(node: ast.AST) -> list[ast.expr]:
    """Return the parts of a template and of the values that `%` or `format` puts into it, in order."""
    match node:
        case ast.BinOp(ast.Constant(str(template)), ast.Mod(), given):
            values = given.elts if isinstance(given, ast.Tuple) else [given]
        case ast.Call(ast.Attribute(ast.Constant(str(template)), "format"), positional, keywords):
            values = [*positional, *(keyword.value for keyword in keywords)]
        case _:
            return []
    first, *texts = _FIELD.split(template)
    parts: list[ast.expr] = [ast.Constant(first)]
    for value, text in zip(values, texts, strict=False):
        parts += [ast.Tuple([value]), ast.Constant(text)]  # In a tuple, a literal too counts as put in.
    return parts


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
