"""Handing complex tensors to kernels, which know them only as real tensors with a last axis of two."""

import torch
from torch import Tensor


def as_pairs(z: Tensor, conjugated: bool) -> Tensor:
    """A real view of `z`, or of its conjugate for a kernel that was built for a tensor with the conjugate bit.

    It is a copy only if the bit is not as tracing foretold.
    """
    return torch.view_as_real((z.conj() if conjugated else z).resolve_conj())


def as_complex(pairs: Tensor) -> Tensor:
    """A kernel's result as a complex tensor. It is detached so that autograd does not take it for a view."""
    return torch.view_as_complex(pairs).detach()
