"""Entries of PyTorch's OpInfo database, and samples of them. Importing this freezes the flags of `torch.backends`."""

import random
from dataclasses import dataclass
from itertools import islice

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_map_only

from tests.support.watching import tensors

MAX_ELEMENTS = 20_000
_MAX_CANDIDATES = 300

ENTRIES = {entry.full_name: entry for entry in database.op_db}

# Entries that draw random numbers reseed on each call, which Dynamo cannot trace.
database.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)


@dataclass(frozen=True)
class Sample:
    label: str
    arguments: tuple  # the positional ones, then the keywords
    differentiable: bool

    def fresh(self, widen=False):
        """Arguments that no run has touched, with the same strides and storage around them."""
        return tree_map_only(torch.Tensor, lambda tensor: self._copy(tensor, widen), self.arguments)

    def _copy(self, tensor, widen):
        widest = torch.complex128 if tensor.is_complex() else torch.float64
        dtype = widest if widen and _is_inexact(tensor.dtype) else tensor.dtype
        plain = tensor.detach()
        if tensor.layout == torch.strided and not tensor.is_conj():
            storage = plain.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
            plain = storage.to(dtype, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return plain.detach().requires_grad_(tensor.requires_grad)


def draw(entry, device, settings):
    """The settings' number of samples in float32 and half as many in each other dtype. Every third has gaps."""
    count, seed = settings.samples, settings.seed
    chooser, samples = random.Random(f"{entry.full_name} {seed}"), []
    for dtype in (getattr(torch, name) for name in settings.dtypes):
        if not entry.supports_dtype(dtype, device):
            continue
        differentiable = _is_inexact(dtype) and dtype in entry.supported_backward_dtypes(device)
        torch.manual_seed(seed)
        inputs = entry.sample_inputs(device, dtype, requires_grad=differentiable, set_seed=False)
        candidates = [pair for pair in enumerate(islice(inputs, _MAX_CANDIDATES)) if _is_small(pair[1])]
        chooser.shuffle(candidates)
        candidates.sort(key=lambda pair: not _has_several_elements(pair[1]))
        # Empty and one-element samples are many and say little, so they get at most the last place in float32.
        wanted = count if dtype == torch.float32 else max(count // 2, 1)
        if dtype == torch.float32 and len(candidates) > wanted > 1:
            candidates[wanted - 1] = candidates[-1]
        for number, sample in candidates[:wanted]:
            if len(samples) % 3 == 1 and "as_strided" not in entry.name and _is_strided(sample):
                sample = sample.noncontiguous()
            label = f"{dtype} sample {number}".removeprefix("torch.")
            samples.append(Sample(label, ((sample.input, *sample.args), sample.kwargs), differentiable))
    return samples


def summary(sample):
    leaves, structure = tree_flatten(sample.arguments)
    return str(structure.unflatten([f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x for x in leaves]))


def _is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def _tensors(sample):
    return tensors((sample.input, sample.args, sample.kwargs))


def _is_small(sample):
    return all(tensor.numel() <= MAX_ELEMENTS for tensor in _tensors(sample))


def _is_strided(sample):
    return all(tensor.layout == torch.strided for tensor in _tensors(sample))


def _has_several_elements(sample):
    return any(tensor.numel() > 1 for tensor in _tensors(sample))
