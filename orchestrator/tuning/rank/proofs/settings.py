"""Proofs for the remedies that are right as long as the script stays away from one feature."""

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence

from orchestrator.spec.tuning import Finding
from orchestrator.tuning.rank.proofs import attempt
from orchestrator.tuning.rank.proofs.program import Loop, Program, Running, nodes_in, word

_FEATURES = {
    "no_gradient_hook": ("register_comm_hook",),
    "gradients_untouched": ("grad", "_grad", "create_graph"),
    "threads_unread": ("get_num_threads",),
    "weights_fixed": ("add_param_group", "create_graph", "sparse", "sparse_grad", "to_sparse"),
    "no_numpy": ("numpy",),
    "compilable": (
        "create_graph",
        "register_forward_hook",
        "register_forward_pre_hook",
        "register_full_backward_hook",
        "jit",
        "onnx",
    ),
    "any_strides": (
        "view",
        "view_as",
        "as_strided",
        "data_ptr",
        "parameters_to_vector",
        "save_file",
        "save_pretrained",
    ),
}
"""By the name of a proof, the attributes and keywords by which code uses the feature that it rules out."""
_OUTPUT = ("print", "info", "debug", "warning")


def findings(program: Program, stack: Sequence[Running], set_up: Sequence[Running]) -> dict[str, Finding]:
    """Attempt all of these proofs, and return their findings by name.

    `stack` is that of a training step, and `set_up` that of the line before which a remedy's statement goes.
    """
    by_name = {name: attempt(_uses(program, words)) for name, words in _FEATURES.items()}
    by_name["set_up_once"] = attempt(_set_up_repeats(program, stack, set_up))
    by_name["resumable_fused"] = attempt(_resumes_with_a_scaler(program))
    return by_name


def _resumes_with_a_scaler(program: Program) -> Iterator[str]:
    """Yield each use of `load_state_dict`, if the program also uses a `GradScaler`.

    A checkpoint from before the patch switches `fused` off again, but a scaler goes on counting on it.
    """
    if any(_uses(program, ("GradScaler",))):
        yield from _uses(program, ("load_state_dict",))


def _uses(program: Program, words: Collection[str], nodes: Iterable[ast.AST] | None = None) -> Iterator[str]:
    """Yield each place that uses one of these identifiers: among `nodes`, or by default in the whole program."""
    searched = program.parents if nodes is None else program.in_order(nodes)
    for node in searched:
        name = word(node)
        is_module = isinstance(node, ast.Name) and name == "numpy"  # Only a tensor's method of that name counts.
        if name in words and not is_module and not _is_only_shown(program, node):
            yield f"{program.place(node)} uses `{name}`"


def _is_only_shown(program: Program, node: ast.AST) -> bool:
    """Tell whether a node merely prints or logs the number of threads."""
    in_output = any(isinstance(outer, ast.Call) and word(outer.func) in _OUTPUT for outer in program.ancestors(node))
    return in_output and word(node) == "get_num_threads"


def _set_up_repeats(program: Program, stack: Sequence[Running], set_up: Sequence[Running]) -> Iterator[str]:
    """Yield the obstacles to `gc.freeze`: set-up code that may run again, and uses of `collect` or `__del__`.

    What is frozen is never freed, which is harmless only if the script builds one model and keeps it.
    """
    later = program.later(stack)
    for frame, line in set_up:
        for scope in program.definitions(frame.f_code, frame.f_globals):
            for node in nodes_in(*ast.iter_child_nodes(scope)):
                again = isinstance(node, Loop) or (isinstance(node, ast.Call) and node in later)
                if again and node.lineno <= line <= (node.end_lineno or line):  # type: ignore[attr-defined]
                    yield f"{program.place(node)} may set training up again"
    yield from _uses(program, ("collect", "__del__"), later)
    for function in program.functions:
        if word(function) == "__del__":
            yield f"{program.place(function)} waits to be collected"
