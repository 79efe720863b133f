"""The passes over a kernel's statements. They let the lowering say what it means, and not mind what follows from it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import assert_never

from fx_fuser.codegen import statements as st
from fx_fuser.codegen.statements import Code, Compound, Statement
from fx_fuser.target import VECTOR_BYTES

Statements = tuple[Statement, ...]


def without_dead_code(statements: Sequence[Statement]) -> Statements:
    """The statements without the constants that nothing reads, such as a position in a loop that needs none."""
    return _prune(statements)[0]


def with_barriers(statements: Sequence[Statement]) -> Statements:
    """The statements with a barrier between each `Publish` and the `Collect` that reads it.

    It goes outside the loops around either, where every thread comes. The opposite hazard, a `Publish` that overwrites
    what is still being read, is avoided by taking turns between two sets of slots.
    """
    published: set[str] = set()
    result: list[Statement] = []
    for statement in statements:
        collected = [x for x in _within(statement) if isinstance(x, st.Collect) and x.array in published]
        if collected:
            result.append(st.Barrier(collected[0].reach))
            published.clear()
        if isinstance(statement, Compound):
            statement = replace(statement, body=with_barriers(statement.body))
        result.append(statement)
        published |= _left_published(statement)
    return tuple(result)


def with_cluster_exit(statements: Sequence[Statement]) -> Statements:
    """The statements, ending with a wait for the whole cluster if blocks read each other's shared memory."""
    inside = (x for statement in statements for x in _within(statement))
    if not any(isinstance(x, st.Collect) and x.reach == "cluster" for x in inside):
        return tuple(statements)
    why = st.Comment("No block may exit while another reads its shared memory")
    return *statements, why, st.Call(Code("meet_cluster()"))


def with_shared_offsets(statements: Sequence[Statement]) -> tuple[Statements, int]:
    """The statements with each shared array placed after the one before, and the bytes that all of them take."""
    end = 0
    result = []
    for statement in statements:
        if isinstance(statement, st.SharedArray):
            statement, end = replace(statement, offset=end), end + statement.size + -statement.size % VECTOR_BYTES
        result.append(statement)
    return tuple(result), end


def _within(statement: Statement) -> Iterator[Statement]:
    """The statement and all that it holds, in order."""
    yield statement
    if isinstance(statement, st.Publish):
        yield statement.statement
    if isinstance(statement, Compound):
        for inner in statement.body:
            yield from _within(inner)


def _left_published(statement: Statement) -> set[str]:
    """The arrays that a statement publishes to, and does not also collect from."""
    inside = list(_within(statement))
    collected = {x.array for x in inside if isinstance(x, st.Collect)}
    return {x.array for x in inside if isinstance(x, st.Publish)} - collected


def _prune(statements: Sequence[Statement]) -> tuple[Statements, set[str]]:
    """The statements that are needed, and the variables that they read from outside."""
    read: set[str] = set()
    kept: list[Statement] = []
    for statement in reversed(statements):
        if isinstance(statement, st.Let):
            if statement.name not in read and not statement.has_effects:
                continue
            read.discard(statement.name)
        elif isinstance(statement, Compound):
            body, inner = _prune(statement.body)
            statement = replace(statement, body=body)
            read |= inner
        read.update(*(expression.reads for expression in _expressions(statement) if expression))
        kept.append(statement)
    return tuple(reversed(kept)), read


def _expressions(statement: Statement) -> tuple[Code | None, ...]:
    """Its own, and not those of its body."""
    match statement:
        case st.Let() | st.Declare():
            return (statement.value,)
        case st.Assign(target, value):
            return target, value
        case st.Call(call, when):
            return call, when
        case st.Publish() | st.Collect():
            return _expressions(statement.statement)
        case st.For(start=start, condition=condition):
            return start, condition
        case st.If(condition):
            return (condition,)
        case st.Scope() | st.SharedArray() | st.Barrier() | st.Comment():
            return ()
        case _:
            assert_never(statement)
