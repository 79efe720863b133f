"""`options={"verify": True}`: check each call of a segment against ATen."""

from typing import Any

import torch

from fx_fuser.compile.failures import save_reproducer
from fx_fuser.errors import FuserError
from fx_fuser.ir.tensor.evaluator import bind_sizes, evaluate
from fx_fuser.ir.tensor.nodes import Fusion
from fx_fuser.runtime.devices import Runner

# By the size of a float. They allow for another order of summation, and one rounding that goes the other way.
_TOLERANCE = {1: 0.25, 2: 2**-5, 4: 1e-3, 8: 1e-9}


class VerificationError(FuserError):
    """A kernel and ATen disagree."""


def verified(call: Runner, fusion: Fusion, device: torch.device) -> Runner:
    written = {output.into.position for output in fusion.outputs if output.into}
    # A result is no more precise than the narrowest value on the way to it.
    narrowest = min(
        (node.dtype.itemsize for node in fusion.nodes if node.operands and node.dtype.is_floating_point), default=8
    )

    def checked(*arguments: Any) -> tuple[torch.Tensor, ...]:
        expected = evaluate(fusion, [x.clone() if place in written else x for place, x in enumerate(arguments)], device)
        results = call(*arguments)
        for number, (result, reference) in enumerate(zip(results, expected, strict=True)):
            if difference := differences(result, reference, narrowest):
                raise VerificationError(
                    f"a segment's output {number} differs from ATen {difference}. "
                    f"A reproducer is saved in {save_reproducer(fusion, bind_sizes(fusion, arguments))}"
                )
        return results

    return checked


def differences(result: torch.Tensor, reference: torch.Tensor, float_bytes: int | None = None) -> str | None:
    """Where two tensors of one shape disagree by more than floats of this size explain, in words."""
    if result.is_complex() or reference.is_complex():
        float_bytes = result.real.itemsize
        result, reference = (torch.view_as_real(x.to(torch.complex128).resolve_conj()) for x in (result, reference))
    wrong = _wrong(result, reference, _TOLERANCE[float_bytes or result.itemsize])
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    first = f"at {list(index)} it is {result[index].item()}, not {reference[index].item()}"
    return f"in {wrong.sum()} of {wrong.numel()} elements: {first}"


def _wrong(result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> torch.Tensor:
    if not result.is_floating_point():
        return result != reference
    result, reference = result.double(), reference.double()
    typical = reference.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num(0).item()
    return ~torch.isclose(result, reference, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
