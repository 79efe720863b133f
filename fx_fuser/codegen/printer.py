"""Statements as CUDA text."""

from collections.abc import Iterable, Iterator
from typing import assert_never

from fx_fuser.codegen import statements as st
from fx_fuser.codegen.statements import Compound, Simple, Statement

_WIDTH = 110  # a loop or a branch around one statement shares its line up to this


def format_statements(statements: Iterable[Statement]) -> str:
    """The statements as the body of a function."""
    return "\n".join(_lines(statements, "  "))


def _lines(statements: Iterable[Statement], indent: str) -> Iterator[str]:
    for statement in statements:
        if not isinstance(statement, Compound):
            yield from [""] * isinstance(statement, st.Comment)
            yield indent + _simple(statement)
            continue
        if isinstance(statement, st.For):
            yield f"{indent}#pragma unroll{'' if statement.unrolled else ' 1'}"
        header = _header(statement)
        match statement.body:
            case [st.Assign() | st.Call() | st.Publish() | st.Collect() as only] if (
                header and len(indent + header + _simple(only)) < _WIDTH
            ):
                yield f"{indent}{header} {_simple(only)}"
            case body:
                yield indent + f"{header} {{".lstrip()
                yield from _lines(body, indent + "  ")
                yield f"{indent}}}"


def _header(statement: Compound) -> str:
    match statement:
        case st.For(type=c_type, counter=counter, start=start, condition=condition, stride=stride):
            advance = f"++{counter}" if stride is None else f"{counter} += {stride}"
            return f"for ({c_type} {counter} = {start}; {condition}; {advance})"
        case st.If(condition=condition):
            return f"if ({condition})"
        case st.Scope():
            return ""
        case _:
            assert_never(statement)


def _simple(statement: Simple) -> str:
    match statement:
        case st.Let(c_type, name, value):
            return f"const {c_type} {name} = {value};"
        case st.Declare(c_type, name, sizes, initial):
            return f"{c_type} {name}{''.join(f'[{size}]' for size in sizes)}{f' = {initial}' if initial else ''};"
        case st.SharedArray(type=c_type, name=name, offset=offset):
            return f"auto* {name} = shared_memory<{c_type}>({offset});"
        case st.Assign(target, value):
            return f"{target} = {value};"
        case st.Call(call, when):
            return f"if ({when}) {call};" if when else f"{call};"
        case st.Publish(statement=inner) | st.Collect(statement=inner):
            return _simple(inner)
        case st.Barrier(reach, why):
            return f"sync_{reach}();" + (f"  // {why}" if why else "")
        case st.Comment(text):
            return f"// {text}"
        case _:
            assert_never(statement)
