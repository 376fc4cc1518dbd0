"""Reads from syntax trees which names each expression is given to, in any of the ways that Python has."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from orchestrator.secrets.names import Hint, hint_of, words

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Scope = tuple[Function, ...]
"""The functions that hold a node, the innermost first."""

_TAKES_NAME_AND_VALUE = re.compile(r"get|getenv|putenv|setdefault|pop|[gs]etattr|set|add_header|DEFINE_\w+")
_FLAG_OR_HEADER = re.compile(r"(?i)(?:--|x-)[\w-]+|authorization")
_LOGS_IN = {"login", "signin", "authenticate", "auth", "authorize", "credential", "credentials"}


class Bindings:
    """An index of which expressions are bound to which names, over several files: a secret may span them."""

    def __init__(self, trees: Iterable[ast.AST]) -> None:
        self.named: list[tuple[str, ast.expr]] = []
        """Every expression that has a name: a variable's, a keyword, a key or a flag."""
        self.hinted: list[tuple[Hint, ast.expr]] = []
        """Unnamed expressions that may be secrets because of where they stand, as in `login("...")`."""
        self._variables: dict[tuple[Function | None, str], list[ast.expr]] = defaultdict(list)
        self._members: dict[str, list[ast.expr]] = defaultdict(list)
        self._scopes: dict[ast.AST, Scope] = {}
        self._functions: dict[str, list[Function]] = defaultdict(list)
        for tree in trees:
            self._note_scopes(tree)
        for node, scope in self._scopes.items():
            self._read_assignment(node, scope)
            self._read_naming(node, scope)

    def of_variable(self, variable: ast.Name) -> list[ast.expr]:
        """Return every expression that is assigned to a variable, in the nearest scope that has its name."""
        keys = [(function, variable.id) for function in (*self._scopes[variable], None)]
        return next((self._variables[key] for key in keys if key in self._variables), [])

    def of_member(self, name: str) -> list[ast.expr]:
        """Return every expression bound to an attribute, key, keyword or global of this name, on any object."""
        return self._members.get(name, []) + self._variables.get((None, name), [])

    def _note_scopes(self, tree: ast.AST) -> None:
        """Record the scope of every node, and every function by the name that it is called by."""
        waiting: list[tuple[ast.AST, Scope]] = [(tree, ())]
        while waiting:
            node, scope = waiting.pop()
            self._scopes[node] = scope
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name != "__init__":
                self._functions[node.name].append(node)
            elif isinstance(node, ast.ClassDef):
                methods = (member for member in node.body if isinstance(member, ast.FunctionDef))
                self._functions[node.name] += [method for method in methods if method.name == "__init__"]
            inner = (node, *scope) if isinstance(node, Function) else scope
            waiting += [(child, inner) for child in ast.iter_child_nodes(node)]

    def _read_assignment(self, node: ast.AST, scope: Scope) -> None:
        """Note what a node gives to a variable: by assigning, looping, importing or declaring a default."""
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value, scope)
            case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr() if node.value:
                self._assign(node.target, node.value, scope)
            case ast.For() | ast.comprehension():
                self._assign(node.target, node.iter, scope)
            case ast.alias(name, str(other_name)):
                self._bind_variable(other_name, ast.Attribute(ast.Constant(None), name, ast.Load()), None)
            case ast.arguments():
                self._read_defaults(node, scope[0])

    def _read_naming(self, node: ast.AST, scope: Scope) -> None:
        """Note the other ways in which a value gets a name: as a result, a key's value, a comparand or an argument."""
        match node:
            case ast.Return(ast.expr() as value) if scope and not isinstance(scope[0], ast.Lambda):
                self._bind_member(scope[0].name, value)
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    self._bind_member(text_of(key), value)
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                self.named += [(name_of(left), right), (name_of(right), left)]
            case ast.List(items) | ast.Tuple(items):
                self._read_pairs(items, are_name_and_value=False)
            case ast.Call():
                self._read_call(node)

    def _assign(self, target: ast.expr, value: ast.expr, scope: Scope) -> None:
        """Bind a value to an assignment's target, item by item if the target unpacks it."""
        if isinstance(target, ast.Name):
            self._bind_variable(target.id, value, scope[0] if scope else None)
        elif isinstance(target, ast.Tuple | ast.List):
            values = [value] * len(target.elts)
            if isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
                values = value.elts
            for one_target, one_value in zip(target.elts, values, strict=True):
                self._assign(one_target, one_value, scope)
        else:
            self._bind_member(name_of(target), value)

    def _read_defaults(self, arguments: ast.arguments, function: Function) -> None:
        """Declare a function's parameters as its variables, and bind each default to its parameter."""
        positional = [*arguments.posonlyargs, *arguments.args]
        for parameter in (*positional, *arguments.kwonlyargs):  # It hides a variable of the same name outside.
            self._variables.setdefault((function, parameter.arg), [])
        last_first = zip(reversed(positional), reversed(arguments.defaults), strict=False)
        for parameter, default in (*last_first, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)):
            if default:
                self._bind_variable(parameter.arg, default, function)

    def _read_call(self, call: ast.Call) -> None:
        """Record the names that a call gives its arguments, and which of those its function hints are secrets."""
        called = name_of(call.func)
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        for name, value in keywords.items():
            self._bind_member(name, value)
        for function in self._functions.get(called, ()):
            self._bind_parameters(function, call.args, keywords)
        self._read_declared_default(call.args, keywords)
        if called not in ("option", "add_argument"):  # After a flag, these take more of its names.
            self._read_pairs(call.args, are_name_and_value=bool(_TAKES_NAME_AND_VALUE.fullmatch(called)))
        self.hinted += _credentials(called, call.args, keywords)

    def _bind_parameters(self, function: Function, positional: list[ast.expr], keywords: dict[str, ast.expr]) -> None:
        """Give a call's arguments to the parameters of one of the user's functions."""
        parameters = (*function.args.posonlyargs, *function.args.args)
        names = [parameter.arg for parameter in parameters if parameter.arg not in ("self", "cls")]
        for name, value in (*zip(names, positional, strict=False), *keywords.items()):
            self._bind_variable(name, value, function)

    def _read_declared_default(self, positional: list[ast.expr], keywords: dict[str, ast.expr]) -> None:
        """Give the default in a call such as `add_argument("--api-key", default=...)` to each name that it declares."""
        names = [text_of(argument) for argument in (*positional, keywords.get("dest"), keywords.get("envvar"))]
        defaults = [keywords[word] for word in ("default", "const", "fallback") if word in keywords]
        for default in defaults:
            for name in names:
                self._bind_member(name.lstrip("-").replace("-", "_"), default)

    def _read_pairs(self, items: Sequence[ast.expr], are_name_and_value: bool) -> None:
        """Take each string in a sequence for a possible name of the next item, as in a command line.

        It may just as well be followed by another name, so that is only a hint unless the string is a flag or a header.
        """
        for index, (first, second) in enumerate(pairwise(items)):
            name = text_of(first)
            if (are_name_and_value and index == 0) or _FLAG_OR_HEADER.fullmatch(name):
                self.named.append((name, second))
            elif name == "login":
                self.hinted.append((Hint.TOKEN, second))
            elif hint_of(name):
                self.hinted.append((Hint.KEY, second))

    def _bind_variable(self, name: str, value: ast.expr, function: Function | None) -> None:
        self.named.append((name, value))
        self._variables[function, name].append(value)

    def _bind_member(self, name: str, value: ast.expr) -> None:
        if name:
            self.named.append((name, value))
            self._members[name].append(value)


def text_of(node: ast.expr | None) -> str:
    """Return the text of a string or bytes literal, or an empty string for any other node."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Constant(bytes(data)):
            return data.decode(errors="replace")
    return ""


def name_of(node: ast.expr) -> str:
    """Return the last name in `name`, `thing.name` or `thing["name"]`."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=key):
            return text_of(key)
    return ""


def _credentials(
    called: str, arguments: Sequence[ast.expr], keywords: dict[str, ast.expr]
) -> Iterator[tuple[Hint, ast.expr]]:
    """Yield each argument that may be a secret, with a hint, judging by the function's name, such as `login`."""
    said = words(called) or [""]
    if said[0] in ("get", "load", "read", "from"):  # These are told where the secret is.
        return
    if said[-1] in _LOGS_IN or (said[0] == "set" and hint_of(called) in (Hint.SECRET, Hint.TOKEN)):
        texts = [argument for argument in arguments if text_of(argument) or not isinstance(argument, ast.Constant)]
        if texts:
            yield Hint.SECRET, texts[-1]
        if "key" in keywords:
            yield Hint.SECRET, keywords["key"]
        for text in texts[:-1]:  # A user's name comes first.
            yield Hint.KEY, text
    elif said[-1] in ("connect", "ftp"):  # They take a host, a user and a password.
        if len(arguments) >= 3:
            yield Hint.SECRET, arguments[2]
    elif hint_of(called) or said[-1] == "client":
        for argument in arguments:
            yield Hint.KEY, argument
