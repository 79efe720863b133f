"""Eager as the oracle, where it leaves an order open or where a CPU takes another formula than CUDA."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def settled(entry):
    """The context in which eager runs this entry."""
    sorts = dict.fromkeys(("sort", "argsort", "msort", "topk"), _StableSorts)
    return {**sorts, "pow": _PowersAsOnCuda}.get(entry.full_name, nullcontext)()


class _PowersAsOnCuda(TorchDispatchMode):
    """CUDA takes a complex power as exp(y log x) in the operands' precision, as tests/data has recorded."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is aten.pow.Tensor_Tensor and result.is_complex() and result.is_cpu:
            base, exponent = (x.to(result.dtype) for x in args)
            a, b, c, d = exponent.real, exponent.imag, base.abs().log(), base.angle()
            product = torch.complex(_fma(a, c, -b * d), _fma(b, c, a * d))
            result.copy_(torch.where(base == 0, result, product.exp()))
        return result


def _fma(x, y, z):
    return (x.double() * y.double() + z.double()).to(x.dtype)


class _StableSorts(TorchDispatchMode):
    """An unstable sort or a top-k may give equal elements in any order. Ours put the earlier first."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))  # eager still decides the errors, the shapes and the strides
        if op.overloadpacket in (aten.sort, aten.topk) and args[0].dim():
            given = {x.name: x.default_value for x in op._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | (kwargs or {})
            dim, descending = given["dim"], given.get("descending", given.get("largest"))
            for result, whole in zip(results, args[0].sort(stable=True, dim=dim, descending=descending), strict=True):
                result.copy_(whole.narrow(dim, 0, result.shape[dim]))
        return results
