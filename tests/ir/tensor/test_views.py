"""Chains of views against torch's, with constant and with symbolic sizes."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fx_fuser.ir import index as ix
from fx_fuser.ir.layout import contiguous_strides, dense_strides, span
from fx_fuser.ir.tensor import build, views
from fx_fuser.ir.tensor.evaluator import evaluate
from fx_fuser.ir.tensor.nodes import Fusion, Output, Reindex
from fx_fuser.ir.tensor.verifier import verify

N, M = ix.size_symbol("n", 1), ix.size_symbol("m", 2)


def factors_of(extent):
    """Primes and atoms, or the whole of a sum."""
    if len(ix.terms(extent)) != 1:
        return [extent]
    ((atoms, scale),) = ix.terms(extent)
    factors = [atom.expr for atom in atoms]
    for prime in (2, 3, 5):
        while scale % prime == 0:
            factors.append(prime)
            scale //= prime
    return [*factors, scale]


def random_view(rng, x, sizes):
    """A view of `x` that is valid for all sizes, and the function that takes it in torch."""

    def known(*values):
        return [ix.evaluate(value, sizes) for value in values]

    rank = len(x.shape)
    kind = rng.choice(["reshape", "reshape", "permute", "permute", "expand", "narrow", "select", "flip", "pad"])
    if kind == "reshape" or rank == 0:
        shape = [1] * rng.randint(1, 4)
        for factor in (factor for extent in x.shape for factor in factors_of(extent)):
            shape[rng.randrange(len(shape))] *= factor
        return views.reshape(x, shape), lambda t: t.reshape(known(*shape))
    if kind == "permute":
        order = rng.sample(range(rank), rank)
        return views.permute(x, order), lambda t: t.permute(order)
    if kind == "expand":
        shape = [2, *(3 if extent == 1 else extent for extent in x.shape)]
        return views.expand(x, shape), lambda t: t.expand(known(*shape))
    axis = rng.randrange(rank)
    extent = x.shape[axis]
    if kind == "flip" or not ix.at_most(1, extent):
        return views.flip(x, axis), lambda t: t.flip(axis)
    if kind == "select":
        position = rng.choice([0, extent - 1, extent // 2])
        return views.select(x, axis, position), lambda t: t.select(axis, *known(position))
    if kind == "narrow":
        start, step = rng.choice([0, 1, extent // 2]), rng.randint(1, 3)
        taken = views.narrow(x, axis, start, ix.ceil_div(extent - start, step), step)
        return taken, lambda t: t[(*[slice(None)] * axis, slice(*known(start), None, step))]
    before, after = rng.choice([(1, 0), (0, 2), (1, 1), (-1, 2), (2, -1), (-1, 0)])
    amounts = [0, 0] * (rank - 1 - axis) + [before, after]
    return views.pad(x, axis, before, after, -1), lambda t: torch.nn.functional.pad(t, amounts, value=-1)


@pytest.mark.parametrize(
    "extents", [(1, 2, 3, 4, 6), (1, 2, 3, N.expr, M.expr, 2 * N.expr)], ids=["static", "symbolic"]
)
@settings(max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(rng=st.randoms(use_true_random=True))
def test_a_chain_of_views_matches_torch(extents, rng):
    sizes = {N: rng.randint(1, 4), M: rng.randint(2, 5)}
    shape = [rng.choice(extents) for _ in range(rng.randint(0, 4))]
    concrete = [ix.evaluate(extent, sizes) for extent in shape]
    x = source = build.tensor_input(0, shape, contiguous_strides(shape), torch.int64)
    expected = argument = torch.arange(math.prod(concrete)).view(concrete)
    for _ in range(rng.randint(1, 6)):
        x, in_torch = random_view(rng, x, sizes)
        expected = in_torch(expected)
    fusion = Fusion((source,), (Output(x, contiguous_strides(x.shape)),), ((N, 1), (M, 2)))
    verify(fusion)
    assert torch.equal(evaluate(fusion, [argument, sizes[N], sizes[M]])[0], expected)


def tensor(*shape):
    return build.tensor_input(0, shape, contiguous_strides(shape), torch.float32)


def test_views_that_undo_each_other_vanish():
    x = tensor(N.expr, 6, M.expr)
    assert views.reshape(views.reshape(x, [2 * N.expr, 3 * M.expr]), x.shape) is x
    assert views.reshape(views.reshape(x, [6 * N.expr * M.expr]), x.shape) is x
    assert views.permute(views.permute(x, [1, 2, 0]), [2, 0, 1]) is x
    assert views.flip(views.flip(x, 2), 2) is x


def test_a_chain_of_views_is_one_node():
    x = tensor(4, 6)
    y = views.select(views.permute(views.reshape(x, [2, 3, 4]), [2, 0, 1]), 0, 1)
    assert isinstance(y, Reindex)
    assert y.operands == (x,)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda x: views.reshape(x, [5, 5]), "cannot reshape"),
        (lambda x: views.permute(x, [0, 0]), "does not permute"),
        (lambda x: views.expand(x, [4, 12]), "cannot broadcast"),
        (lambda x: views.expand(x, [6]), "cannot broadcast"),
    ],
)
def test_an_impossible_view_is_refused(view, message):
    with pytest.raises(build.IllFormed, match=message):
        view(tensor(4, 6))


def test_layouts_match_torch():
    x = torch.empty(2, 3, 4, 5, memory_format=torch.channels_last)
    assert dense_strides(x.shape, [0, 2, 3, 1]) == x.stride()
    assert contiguous_strides(x.shape) == x.contiguous().stride()
    assert span(x.shape, x.stride()) == x.numel()
    assert span((3, 0), (7, 1)) == 0
