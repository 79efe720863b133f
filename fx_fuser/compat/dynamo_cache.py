"""Compiling without leaving a trace in Dynamo, which has no public way to do so.

Dynamo keeps its cache on code objects, and counts every entry there towards one limit, whatever its backend. It also
remembers the sizes that it has seen. Left alone, a few reports would make the caller's own `torch.compile` of the
same function go dynamic, and then give up.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx
from torch._dynamo import config, convert_frame, eval_frame, exc, pgo

from fx_fuser.compat.patches import patched, wrapped


@contextmanager
def compiled_aside(
    fn: Callable[..., Any], backend: Callable[..., Any], skipped: Callable[[CodeType, str], None]
) -> Iterator[Callable[..., Any]]:
    """`fn` under `backend`, which also takes over any parts that are already compiled.

    `skipped` is told of each frame that Dynamo gives up on and leaves to eager, with its reason.
    """

    def compile_frame(original: Callable[..., Any], code: CodeType, *more: Any, **settings: Any) -> Any:
        try:
            return original(code, *more, **settings)
        except exc.Unsupported as refusal:
            skipped(code, refusal.msg.strip().partition("\n")[0])
            raise

    before = {id(code): (code, guards) for code, guards in _cached()}
    for code, guards in before.values():
        if not guards:  # Dynamo may have marked it as skipped, and would not say so again
            eval_frame.reset_code(code)
    room = config.recompile_limit + max((len(guards) for _, guards in before.values()), default=0)
    try:
        with (
            patched(pgo, "_CODE_STATE", None),
            wrapped(convert_frame, "_compile", compile_frame),
            config.patch(recompile_limit=room),
            torch.compiler.set_stance("default", force_backend=backend),
        ):
            yield torch.compile(fn, backend=backend)
    finally:
        for code, guards in _cached():
            _, old = before.get(id(code), (code, []))
            _forget(code, [guard for guard in guards if guard not in old], is_shared=bool(old))


def with_own_cache(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a closure with a code object of its own, since Dynamo limits the compilations of each."""
    return FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)


def graph_break_of(gm: fx.GraphModule) -> str | None:
    cause: Any = getattr(gm, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    places = [f" at {frame.filename}:{frame.lineno}" for frame in cause.user_stack[-1:]]
    return "".join([cause.reason.strip().partition("\n")[0], *places])


def _cached() -> list[tuple[CodeType, list[Any]]]:
    """Each code object that Dynamo has met, with the guards of its cache entries."""
    codes = filter(None, (reference() for reference in convert_frame.input_codes.seen))
    return [(code, [entry.guard_manager for entry in eval_frame._debug_get_cache_entry_list(code)]) for code in codes]


def _forget(code: CodeType, guards: list[Any], is_shared: bool) -> None:
    if guards and not is_shared:
        eval_frame.remove_from_cache(code)
        return
    # A single entry cannot be removed. But one that is tied to an object which the frame lacks is not counted.
    for guard in guards:
        guard.id_matched_objs["<fx_fuser.explain>"] = weakref.ref(compiled_aside)
