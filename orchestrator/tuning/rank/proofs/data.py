"""Proves that batches stay the same when they are fetched ahead of time, or in other processes."""

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import PurePath
from types import FunctionType
from typing import Any

from orchestrator.spec.tuning import Finding
from orchestrator.tuning.rank.proofs import known
from orchestrator.tuning.rank.proofs.aliases import Aliases, Aliasing
from orchestrator.tuning.rank.proofs.flow import Flow, Use
from orchestrator.tuning.rank.proofs.program import (
    CONSTRUCTORS,
    Function,
    Program,
    Running,
    body_of,
    is_stored,
    nodes_in,
    parameters,
    word,
)
from orchestrator.tuning.rank.proofs.reach import Reach

_FILE_READERS = ("open", "load", "read", "imread", "File", "fromfile")
_FILE_MOVERS = ("os.replace", "os.rename", "os.remove", "os.symlink", "os.link", "os.system", "shutil.", "subprocess.")
_OTHER_WRITERS = (
    *("savez", "savez_compressed", "savetxt", "save_file", "dump", "imwrite", "imsave", "memmap", "open_memmap"),
    *("to_parquet", "to_json", "to_pickle", "write_table", "symlink_to"),
)
_READ_THEIR_ARGUMENTS = ("torch.utils.data.", "torch.save", "tqdm.", "builtins.vars", "builtins.id", "logging.")


def seen_to_change(before: Reach, after: Reach) -> Iterator[Finding]:
    """Yield a failed finding for each value that fetching reads and that differs between two snapshots."""
    for key, summary in before.state.items():
        if after.state.get(key, summary) != summary:
            yield Finding("failed", f"`{key[1]}`, which fetching reads, changed while the job trained")


def fetching_has_effects(program: Program, reach: Reach, collate: Any = None) -> Iterator[str]:
    """Yield each side effect that fetching a batch may have, which would stay inside a loader's worker process."""
    yield from reach.obstacles
    region = _nodes_of(reach.functions)
    for node in program.in_order(region):
        path = reach.library_calls.get(node)
        if path and not known.is_pure(path) and not _seeds_from_the_worker(program, node):
            yield f"{program.place(node)} calls {path}, which may keep state or differ in a worker"
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield f"{program.place(node)} assigns to `{node.names[0]}` while fetching"
        if isinstance(node, ast.Call) and _writes_a_file(node):
            yield f"{program.place(node)} writes a file while fetching"
    collating = [(function, Aliasing.PARTS) for function in _definitions(program, collate)]
    flow = Flow(program, Aliases(program, [], reach.objects.values(), reach.bulk), region, collating, transforms=True)
    for use in flow.sorted_uses():
        if use.kind == "sets" or _may_change(program, use):
            yield f"{program.place(use.node)} may change {_subject(use)} while fetching"


def script_interferes(
    program: Program, reach: Reach, stack: Sequence[Running], allowed: Collection[str] = ()
) -> Iterator[str]:
    """Yield each way in which code that runs after `stack` may change what fetching reads.

    The methods named in `allowed` may do so.
    """
    fetching = set(reach.functions)
    exempt = [
        function
        for function in program.functions
        if word(function) in allowed or (function in fetching and _is_special(function))
    ]
    later = program.later(stack) - _nodes_of(exempt)
    aliases = Aliases(program, stack, reach.objects.values(), reach.bulk)
    yield from _interferes_by_name(program, reach, aliases, later)
    for use in Flow(program, aliases, later).sorted_uses():
        sets = use.kind == "sets" and use.name in reach.attributes
        if sets or (_may_change(program, use) and use.name not in (*allowed, "set_epoch")):
            yield f"{program.place(use.node)} may change {_subject(use)}, which fetching reads"


def _interferes_by_name(program: Program, reach: Reach, aliases: Aliases, later: set[ast.AST]) -> Iterator[str]:
    """Yield an obstacle wherever later code sets a variable, reseeds or writes a file that fetching depends on."""
    fetching = set(reach.functions)
    paths_read = _paths_read(program, reach)
    for node in program.in_order(later):
        name = word(node)
        reseeds = name in known.SEEDERS and reach.draws and program.scope_of(node) not in fetching
        if is_stored(node) and _is_read_by_fetching(program, reach, aliases, node):
            yield f"{program.place(node)} sets `{name}`, which fetching reads"
        elif program.library_path(node) in ("builtins.globals", "builtins.exec"):
            yield f"{program.place(node)} may set any variable"
        elif reseeds and not _is_own_generator(program, node):
            yield f"{program.place(node)} seeds a generator again, and workers would draw otherwise"
        elif isinstance(node, ast.Call) and _changes_a_file(program, node) and _paths_in(program, node) & paths_read:
            yield f"{program.place(node)} may write a file that fetching reads"


def ignores_its_index(reach: Reach) -> bool:
    """Return whether some `__getitem__` never uses its index, so that only random draws make samples differ."""
    return any(
        parameters(function)[-1] not in map(word, nodes_in(*body_of(function)))
        for function in reach.functions
        if word(function) == "__getitem__"
    )


def _nodes_of(functions: Iterable[Function]) -> set[ast.AST]:
    nodes: set[ast.AST] = set()
    for function in functions:
        nodes.update(nodes_in(*body_of(function)))
    return nodes


def _is_special(function: Function) -> bool:
    return word(function).startswith("__")


def _subject(use: Use) -> str:
    """Return the changed object's name in backticks, or "the data", for an obstacle's message."""
    name = use.name if use.kind in ("sets", "changes") else ""
    if use.kind == "calls" and isinstance(use.node, ast.Call):
        name = word(getattr(use.node.func, "value", None))
    return f"`{name}`" if name else "the data"


def _definitions(program: Program, value: Any) -> list[Any]:
    """Find the user's function behind a callable: through partials, wrappers and `__call__`."""
    for inner in ("func", "__func__", "data_collator"):
        if hasattr(value, inner):
            return _definitions(program, getattr(value, inner))
    function = value if type(value) is FunctionType else type(value).__call__
    if type(function) is FunctionType and any(function.__globals__ is space for space in program.namespaces.values()):
        return program.definitions(function.__code__, function.__globals__)
    return []


def _may_change(program: Program, use: Use) -> bool:
    """Return whether a use may mutate its object. A call of the user's method is judged by its body instead."""
    if use.kind == "calls":
        is_own = isinstance(use.node, ast.Call) and program.callees(use.node.func)
        return use.name in known.MUTATORS or not (is_own or known.only_reads(use.name))
    if use.kind == "hands" and not use.name.startswith("."):
        return not (known.is_pure(use.name) or use.name.startswith(_READ_THEIR_ARGUMENTS))
    return use.kind == "changes"


def _is_read_by_fetching(program: Program, reach: Reach, aliases: Aliases, target: ast.AST) -> bool:
    """Tell whether an assignment's target is something that fetching reads.

    Attributes are matched by name alone, so that no alias can hide one, unless they are plainly another object's.
    """
    scope = program.scope_of(target)
    if isinstance(target, ast.Name):
        return (program.owner(scope, target.id), target.id) in reach.variables
    if not isinstance(target, ast.Attribute) or target.attr not in reach.stored:
        return False
    owner = program.class_of(scope)
    if owner and word(target.value) == "self":
        return word(scope) not in CONSTRUCTORS and owner.name in aliases.classes
    return target.attr != "data"  # That is also how a weight is set. On the data set itself, the flow sees it.


def _writes_a_file(call: ast.Call) -> bool:
    """Tell whether a call is a known writer, or opens a file in a mode that is not plainly for reading."""
    if word(call.func) not in ("open", "File"):
        return word(call.func) in known.FILE_WRITERS
    modes = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
    if call.args and isinstance(call.args[0], ast.Constant) and len(str(call.args[0].value)) <= 3:
        modes.append(call.args[0])  # as in `path.open("w")`
    return not all(isinstance(mode, ast.Constant) and set(str(mode.value)) <= set("rbt") for mode in modes)


def _changes_a_file(program: Program, call: ast.Call) -> bool:
    """Tell whether a call may write a file, put another in its place, or start a program that does."""
    path = program.library_path(call.func) or ""
    if path.startswith(_FILE_MOVERS) or word(call.func) in _OTHER_WRITERS:
        return True
    moves_a_path = word(call.func) == "replace" and len(call.args) == 1  # That of a string takes two.
    return moves_a_path or _writes_a_file(call)


def _paths_in(program: Program, call: ast.Call) -> set[str]:
    """Return the names and the strings from which a call may build its path. Modes and separators are too short."""
    receiver = getattr(call.func, "value", call.func)
    leaves = []
    for part in (*call.args[:2], *(keyword.value for keyword in call.keywords), receiver):
        for node in ast.walk(part):
            if node is receiver or not isinstance(program.parents.get(node), ast.Attribute):
                leaves.append(node)
    pieces = set()
    for node in leaves:
        value = node.value if isinstance(node, ast.Constant) else program.value(node)
        if isinstance(value, str | PurePath):
            pieces |= {str(value), *str(value).split()}  # It may be a command, with a path among its words.
        if isinstance(node, ast.Attribute) and not program.library_path(node):
            pieces.add(node.attr)
    return {piece for piece in pieces if len(piece) > 3}


def _paths_read(program: Program, reach: Reach) -> set[str]:
    """Return the strings and names from which fetching may build a path. If it opens no file, there are none."""
    region = _nodes_of(reach.functions)
    if not any(isinstance(node, ast.Call) and word(node.func).startswith(_FILE_READERS) for node in region):
        return set()
    strings = {node.value for node in region if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    function_names = {word(function) for function in program.functions}
    return strings | reach.strings | (reach.stored - function_names)


def _is_own_generator(program: Program, seeder: ast.AST) -> bool:
    """Return whether a name like `seed` is harmless: it is not called, or is an object's method in `__iter__`."""
    if getattr(program.parents[seeder], "func", None) is not seeder:
        return True
    if program.library_path(seeder) or not isinstance(seeder, ast.Attribute):
        return False
    return word(program.scope_of(seeder)) == "__iter__"


def _seeds_from_the_worker(program: Program, seeder: ast.AST) -> bool:
    """Return whether a seeding call's argument derives from `initial_seed`, as in a usual `worker_init_fn`."""
    call = program.parents[seeder]
    scope = program.scope_of(seeder)
    if word(seeder) not in known.SEEDERS or not isinstance(call, ast.Call) or _is_special(scope):  # type: ignore[arg-type]
        return False
    derived = {"initial_seed"}
    for node in nodes_in(*body_of(scope)):
        if isinstance(node, ast.Assign) and derived & {*map(word, ast.walk(node.value))}:
            derived |= {word(target) for target in node.targets}
    return any(derived & {*map(word, ast.walk(argument))} for argument in call.args)
