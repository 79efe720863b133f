"""Keeping autograd from making a gradient of zeros for an output of a compiled graph that nothing used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper

from fx_fuser.compat.patches import patched


@contextmanager
def shapes_for_absent_gradients(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """A backward that is wrapped while this lasts gets a `torch.Size` in the place of such zeros, if `is_wanted()`."""
    wrap, thread = RuntimeWrapper.post_compile, get_ident()

    def post_compile(wrapper: Any, function: Any, *arguments: Any, **settings: Any) -> Any:
        if wrapper.trace_joint and get_ident() == thread and is_wanted():
            _pass_shapes(function.__self__)
        return wrap(wrapper, function, *arguments, **settings)

    with patched(RuntimeWrapper, "post_compile", post_compile):
        yield


def _pass_shapes(function: Any) -> None:
    """Change the `autograd.Function` that AOTAutograd has made. It hands on a gradient that is no tensor as it is."""
    if function.maybe_subclass_metadata is not None:  # one gradient is then several tensors
        return
    forward, backward, key = function.forward, function.backward, function._compiled_autograd_key

    def without_zeros(ctx: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        return forward(ctx, *inputs)

    def with_shapes(ctx: Any, *gradients: Any) -> Any:
        if getattr(function, "boxed_grads_call", False):  # one list, which the callee empties
            gradients[0][:] = _filled(ctx, gradients[0])
            return backward(ctx, *gradients)
        return backward(ctx, *_filled(ctx, gradients))

    def with_zeros(ctx: Any) -> Any:
        """Compiled autograd asks this first, and then runs the traced backward in the place of ours."""
        ctx.set_materialize_grads(True)
        return key(ctx)

    function.forward, function.backward = staticmethod(without_zeros), staticmethod(with_shapes)
    function._compiled_autograd_key = staticmethod(with_zeros)


def _filled(ctx: Any, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | torch.Size]:
    outputs = ctx._input_metadata
    return [torch.Size(outputs[place].shape) if x is None else x for place, x in enumerate(gradients)]
