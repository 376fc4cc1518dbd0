"""Sets one argument of a call in the user's source, keeping the call's layout and comments."""

from collections.abc import Callable

import libcst as cst
import libcst.matchers as m

_NO_SPACE = cst.SimpleWhitespace("")
_BIND_TIGHTLY = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)


def index_of(call: cst.Call, keyword: str, position: int | None) -> int | None:
    """Return where a call passes an argument, by keyword or by position, or None if it does not."""
    for index, argument in enumerate(call.args):
        if argument.keyword:
            if argument.keyword.value == keyword:
                return index
        elif index == position and not argument.star:
            return index
    return None


def with_argument(
    call: cst.Call, keyword: str, position: int | None, code: str, code_of: Callable[[cst.CSTNode], str]
) -> cst.Call:
    """Return the call with one argument set to `code`, in which `{old}` stands for the argument as it was."""
    arguments = list(call.args)
    index = index_of(call, keyword, position)
    if index is not None:
        old = arguments[index].value
        old_code = code_of(old) if isinstance(old, _BIND_TIGHTLY) else f"({code_of(old)})"
        arguments[index] = arguments[index].with_changes(value=cst.parse_expression(code.replace("{old}", old_code)))
        return call.with_changes(args=arguments)

    new = cst.Arg(cst.parse_expression(code), cst.Name(keyword), cst.AssignEqual(_NO_SPACE, _NO_SPACE))
    unpacked = [index for index, argument in enumerate(arguments) if argument.star == "**"]
    if len(unpacked) != 1:
        return call.with_changes(args=_appended(call, new))
    # The mapping may hold the same keyword, so `**options` becomes `**dict(options, keyword=value)`.
    mapping = arguments[unpacked[0]]
    arguments[unpacked[0]] = mapping.with_changes(value=_merged(mapping.value, keyword, new))
    return call.with_changes(args=arguments)


def _merged(mapping: cst.BaseExpression, keyword: str, new: cst.Arg) -> cst.Call:
    """Return a call of `dict` that gives the mapping with one more item."""
    if m.matches(mapping, m.Call(m.Name("dict"))):
        call = cst.ensure_type(mapping, cst.Call)
    else:
        call = cst.Call(cst.Name("dict"), [cst.Arg(mapping)])
    others = [argument for argument in call.args if not (argument.keyword and argument.keyword.value == keyword)]
    return call.with_changes(args=[*others, new])


def _appended(call: cst.Call, new: cst.Arg) -> list[cst.Arg]:
    """Return a call's arguments and one more. Where each argument has a line of its own, so does the new one."""
    if not call.args:
        return [new]
    *others, last = call.args
    before_last = _space_after_comma(others[-1]) if others else call.whitespace_before_args
    after_last = _space_after_comma(last) or last.whitespace_after_arg
    if isinstance(before_last, cst.ParenthesizedWhitespace) and isinstance(after_last, cst.ParenthesizedWhitespace):
        return [*others, *_on_a_new_line(last, new, before_last, after_last)]
    new = new.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    last = last.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=_NO_SPACE)
    return [*others, last, new]


def _space_after_comma(argument: cst.Arg) -> cst.BaseParenthesizableWhitespace | None:
    return argument.comma.whitespace_after if isinstance(argument.comma, cst.Comma) else None


def _on_a_new_line(
    last: cst.Arg, new: cst.Arg, before_last: cst.ParenthesizedWhitespace, after_last: cst.ParenthesizedWhitespace
) -> list[cst.Arg]:
    """Return the last argument and the new one below it, indented alike. A comment stays on the line that it was on."""
    comma = cst.Comma(whitespace_after=after_last.with_changes(last_line=before_last.last_line))
    before_bracket = after_last.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
    if isinstance(last.comma, cst.Comma):
        new = new.with_changes(comma=cst.Comma(whitespace_after=before_bracket))
    else:
        new = new.with_changes(whitespace_after_arg=before_bracket)
    return [last.with_changes(comma=comma, whitespace_after_arg=_NO_SPACE), new]
