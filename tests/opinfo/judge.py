"""Whether a compiled result is right.

Eager in the same dtype comes first, at `torch.testing`'s default tolerances. But a sum may be taken in another order,
and eager on the CPU often rounds where CUDA does not. So what differs from eager is judged against float64.
"""

import torch

_RTOL = {torch.float64: 1e-7, torch.float32: 1.3e-6, torch.float16: 1e-3, torch.bfloat16: 1.6e-2}
_ATOL = 1e-5


def difference_in_kind(got, want):
    if not isinstance(want, torch.Tensor):
        return None if got == want or (got != got and want != want) else f"{got!r} instead of {want!r}"
    if not isinstance(got, torch.Tensor):
        return f"{got!r} instead of a tensor"
    for name in ("dtype", "shape", "device", "layout"):
        if getattr(got, name) != getattr(want, name):
            return f"{name} {getattr(got, name)} instead of {getattr(want, name)}"
    return None


def difference_in_value(got, want, find_exact):
    """`find_exact()` gives the float64 result, or None if there is none."""
    rtol = _RTOL.get(want.dtype.to_real())
    got, want = _plain(got), _plain(want)
    wrong = ~_close(got, want, rtol)
    if wrong.any() and (exact := find_exact()) is not None and exact.shape == want.shape:
        exact = _plain(exact)
        wrong &= ~_close(got, exact, rtol)
        if rtol is not None:
            # Where terms cancel no tolerance is relative, so eager's own worst error is the measure.
            eager_error = (want - exact).abs().nan_to_num(0, 0).max()
            wrong &= ~((got - exact).abs() <= 2 * eager_error)
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return f"{int(wrong.sum())} of {wrong.numel()} differ; at {first}, {got[first].item()} for {want[first].item()}"


def _plain(tensor):
    tensor = tensor.detach().to_dense().cpu()
    return tensor.cdouble() if tensor.is_complex() else tensor.double() if tensor.is_floating_point() else tensor


def _close(got, want, rtol):
    return got == want if rtol is None else torch.isclose(got, want.to(got.dtype), rtol, _ATOL, equal_nan=True)
