"""Eager with its ties settled. An unstable sort or a top-k may give equal elements in any order."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_ENTRIES = ("sort", "argsort", "msort", "topk")


def earlier_first(entry):
    """A context in which this entry's sorts are stable."""
    return _StableSorts() if entry.full_name in _ENTRIES else nullcontext()


class _StableSorts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))  # eager still decides the errors, the shapes and the strides
        if op.overloadpacket in (aten.sort, aten.topk) and args[0].dim():
            given = {x.name: x.default_value for x in op._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | (kwargs or {})
            dim, descending = given["dim"], given.get("descending", given.get("largest"))
            for result, whole in zip(results, args[0].sort(stable=True, dim=dim, descending=descending), strict=True):
                result.copy_(whole.narrow(dim, 0, result.shape[dim]))
        return results
