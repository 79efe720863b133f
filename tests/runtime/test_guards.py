"""Which calls fit a variant for float32 matrices of `rows` by `8 * n`, with at most 64 rows."""

from dataclasses import replace

import pytest
import torch

from fx_fuser.runtime.executable import Guards, SizeGuard, TensorGuard
from fx_fuser.runtime.guards import admits, define, guard_lines
from fx_fuser.runtime.layouts import is_lazy

MATRIX = TensorGuard(0, torch.float32, ("rows", "8 * n"), ("8 * n", 1), aligned=True, written=False)
SIZES = SizeGuard("rows", 0, "size", 0, None), SizeGuard("n", 0, "size", 1, None, factor=8)
GUARDS = Guards(1, SIZES, (MATRIX,), ("-rows + 64",))


def sizes_of(x, guarded=False):
    """What a call names `rows` and `n`, or None if it does not fit."""
    scope = {"torch": torch, "device": torch.device("cpu"), "current_device": lambda: None, "is_lazy": is_lazy}
    return define("call", "a0", [*guard_lines(GUARDS, None, guarded, "return None"), "return rows, n"], scope)(x)


@pytest.mark.parametrize(
    ("shape", "named"), [((3, 16), (3, 2)), ((64, 4096), (64, 512)), ((65, 16), None), ((3, 20), None)]
)
def test_a_call_and_the_compiler_agree_on_which_sizes_fit(shape, named):
    assert sizes_of(torch.empty(shape)) == named
    assert admits(GUARDS, shape, misaligned=()) == (named is not None)


@pytest.mark.parametrize(
    "x",
    [
        torch.empty(3, 16, dtype=torch.float64),
        torch.empty(3, 16, device="meta"),
        torch.empty(48),
        torch.empty(16, 3).t(),
        torch.empty(49)[1:].view(3, 16),
        torch._neg_view(torch.empty(3, 16)),
        2.5,
    ],
    ids=["dtype", "device", "rank", "strides", "misaligned", "lazily negated", "a number"],
)
def test_anything_else_that_a_kernel_relies_on_is_checked(x):
    assert sizes_of(x) is None


def test_an_axis_of_one_element_may_have_any_stride():
    assert sizes_of(torch.empty_strided((1, 16), (999, 1))) == (1, 2)


def test_a_guarded_caller_vouches_for_the_dtype_but_not_for_the_strides():
    assert sizes_of(torch.empty(3, 16, dtype=torch.float64), guarded=True) == (3, 2)
    assert sizes_of(torch.empty(16, 3).t(), guarded=True) is None


def test_a_size_that_was_made_a_constant_must_keep_its_value():
    guards = Guards(1, (SizeGuard("k", 0, "value", 0, 3),), (), ())
    assert [admits(guards, [k], ()) for k in (3, 4)] == [True, False]


@pytest.mark.parametrize(("rule", "fits"), [("any", [False, True, True]), ("all", [False, False, True])])
def test_a_variant_for_misaligned_tensors_leaves_aligned_calls_to_a_faster_one(rule, fits):
    tensors = tuple(replace(MATRIX, argument=place, aligned=False) for place in (0, 1))
    guards = Guards(2, (), tensors, (), rule)
    assert [admits(guards, [], misaligned) for misaligned in ((), (0,), (0, 1))] == fits
