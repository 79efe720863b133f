"""How eager on CUDA fills a tensor with random numbers, for each op that we can follow bit for bit.

`sampler_of` gives the pure op and its arguments, or refuses with the reason that `explain` shows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fx_fuser.compat.internals import OpOverload
from fx_fuser.ir.dtypes import compute_dtype, dtype_name
from fx_fuser.ir.tensor.build import represent, require
from fx_fuser.passes.convert.rules import random as pure
from fx_fuser.passes.convert.sizes import has_hint, hint
from fx_fuser.passes.graph.schemas import named_arguments
from fx_fuser.runtime.devices import device_of
from fx_fuser.runtime.random import is_dropout_known
from fx_fuser.target import VECTOR_BYTES

aten = torch.ops.aten

_BLOCK = 256  # threads, in eager's kernels
_WIDE_RANGE = 2**28  # from this many integers on, eager takes two words for each
_SINGLE_OR_LESS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_REFUSED = "eager refuses its arguments"

_Fill = tuple[OpOverload, tuple[Any, ...]]  # a pure op and its own parameters


@dataclass(frozen=True, slots=True)
class Sampler:
    """The arguments of a pure op. The `result` of a complex op is its pairs, which eager fills as a real tensor."""

    op: OpOverload
    parameters: tuple[Any, ...]
    result: Tensor
    order: Sequence[int]
    threads: int
    width: int = 1
    words: int | None = None  # how far the generator moves, where the count does not decide that

    @property
    def elements_per_counter(self) -> int:
        """How many of a thread's elements one Philox counter, of four words, is reserved for."""
        return 2 if self.op is pure.WIDE_INTEGER else 4


def sampler_of(node: fx.Node, device_type: str) -> Sampler:
    """For a node whose target is in `RANDOM_OPS`. Raises `IllFormed` where the numbers might not be eager's."""
    traced: Any = node.meta.get("val")
    result = traced[0] if isinstance(traced, list | tuple) else traced
    given = named_arguments(node)
    require(is_plain(result), "it is not a plain tensor, or its size depends on data")
    require(result.device.type == device_type, f"its result is on {result.device.type}, not on {device_type}")
    require(given.get("generator") is None, "it has a generator of its own")
    for name in ("p", "from", "to", "mean", "std", "train", "lambd", "median", "sigma"):
        require(not isinstance(given.get(name), fx.Node), f"its argument {name} is known only at run time")
    target = device_of(result.device).target
    threads = target.sm_count * (target.threads_per_sm // _BLOCK) * _BLOCK
    if node.target is aten.native_dropout.default:
        return _dropout(given["input"].meta["val"], traced[1], given["p"], given["train"], threads)
    require(not given.get("pin_memory"), _REFUSED)
    require(result.numel() * result.itemsize < 2**31, "eager fills 2 GiB or more in several pieces")
    if node.target is aten.bernoulli.default:
        _require_dtype(result.dtype, _SINGLE_OR_LESS)
        words = 0 if 0 in map(hint, result.shape) else 12
        return Sampler(pure.BERNOULLI_EACH, (given["self"],), result, range(result.dim()), threads=0, words=words)
    op, parameters = _FILLS[node.target](given, result.dtype)
    if result.is_complex():
        with result.fake_mode:
            result = torch.view_as_real(result)
    return Sampler(op, parameters, result, _memory_order(result), threads)


def is_plain(x: object) -> bool:
    """Whether it is a traced, strided tensor whose sizes do not depend on data."""
    if not isinstance(x, Tensor) or not hasattr(x, "fake_mode") or x.layout != torch.strided or x.is_nested:
        return False
    return all(map(has_hint, (*x.shape, *x.stride(), x.storage_offset()))) and not x.is_conj()


def _dropout(x: Tensor, mask: Tensor, p: float, train: bool | None, threads: int) -> Sampler:
    require(train is not False and 0 <= p < 1, _REFUSED)
    require(is_plain(x), "it is not a plain tensor, or its size depends on data")
    _require_dtype(x.dtype, (*_SINGLE_OR_LESS, torch.float64))
    is_aligned = hint(x.storage_offset()) * x.itemsize % VECTOR_BYTES == 0
    require(is_aligned, f"its input is not {VECTOR_BYTES}-byte aligned, which changes eager's mask")
    require(is_dropout_known(x.device), "this torch deals out dropout's random words in another way")
    keep = (represent(1.0 - p, compute_dtype(x.dtype)),)
    if not _is_dense(x):
        return Sampler(pure.BERNOULLI, keep, mask, range(x.dim()), threads)
    return Sampler(pure.BERNOULLI, keep, mask, _memory_order(x), threads, width=VECTOR_BYTES // x.itemsize)


def _uniform(given: dict[str, Any], dtype: torch.dtype) -> _Fill:
    _require_dtype(dtype.to_real(), _SINGLE_OR_LESS)
    low, high, limit = given.get("from", 0.0), given.get("to", 1.0), torch.finfo(dtype).max
    require(-limit <= low <= high <= limit and high - low <= limit, _REFUSED)
    return pure.UNIFORM, (low, high)


def _normal(given: dict[str, Any], dtype: torch.dtype) -> _Fill:
    """Each part of a complex number gets half the variance."""
    _require_dtype(dtype.to_real(), _SINGLE_OR_LESS)
    std = given.get("std", 1.0)
    require(std >= 0, _REFUSED)
    return pure.NORMAL, (given.get("mean", 0.0), std / 2**0.5 if dtype.is_complex else std)


def _bernoulli(given: dict[str, Any], dtype: torch.dtype) -> _Fill:
    _require_dtype(dtype, _SINGLE_OR_LESS + _INTEGERS)
    require(0 <= given["p"] <= 1, _REFUSED)
    return pure.BERNOULLI, (represent(given["p"], torch.float32),)


def _exponential(given: dict[str, Any], dtype: torch.dtype) -> _Fill:
    _require_dtype(dtype, _SINGLE_OR_LESS)
    require(given["lambd"] > 0, _REFUSED)
    return pure.EXPONENTIAL, (given["lambd"],)


def _cauchy(given: dict[str, Any], dtype: torch.dtype) -> _Fill:
    _require_dtype(dtype, _SINGLE_OR_LESS)
    require(given["sigma"] > 0, _REFUSED)
    return pure.CAUCHY, (given["median"], given["sigma"])


def _geometric(given: dict[str, Any], dtype: torch.dtype) -> _Fill:
    _require_dtype(dtype, _SINGLE_OR_LESS + _INTEGERS[1:])
    require(0 < given["p"] < 1, _REFUSED)
    return pure.GEOMETRIC, (given["p"],)


def _log_normal(given: dict[str, Any], dtype: torch.dtype) -> _Fill:
    _require_dtype(dtype, _SINGLE_OR_LESS)
    require(given["std"] > 0, _REFUSED)
    return pure.LOG_NORMAL, (given["mean"], given["std"])


def _integer(given: dict[str, Any], dtype: torch.dtype) -> _Fill:
    """A symbolic bound leaves guards: that it fits the dtype, and on which side of `_WIDE_RANGE` it lies."""
    _require_dtype(dtype, (*_SINGLE_OR_LESS, torch.float64, *_INTEGERS))
    bounds: tuple[Any, Any] = given.get("low", 0), given["high"]
    low, high = (bound.meta["val"] if isinstance(bound, fx.Node) else bound for bound in bounds)
    require(has_hint(low) and has_hint(high), "its bounds depend on data")
    if dtype.is_floating_point:
        greatest = round(2 / torch.finfo(dtype).eps)
        least = -greatest
    else:
        least, greatest = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    require(low < high, _REFUSED)
    fits = least <= low and high - 1 <= greatest and high - low <= 2**63 - 1
    require(fits, f"{dtype_name(dtype)} does not hold every integer of its range, and their number")
    return pure.WIDE_INTEGER if high - low >= _WIDE_RANGE else pure.INTEGER, bounds


def _require_dtype(dtype: torch.dtype, known: Sequence[torch.dtype]) -> None:
    require(dtype in known, f"its random numbers are not generated in {dtype_name(dtype)}")


_FILLS: dict[Any, Callable[[dict[str, Any], torch.dtype], _Fill]] = {
    **dict.fromkeys((aten.rand.default, aten.rand_like.default, aten.uniform.default), _uniform),
    **dict.fromkeys((aten.randn.default, aten.randn_like.default), _normal),
    **dict.fromkeys((aten.normal_functional.default, aten.normal.float_float), _normal),
    **dict.fromkeys((aten.randint.default, aten.randint.low), _integer),
    **dict.fromkeys((aten.randint_like.default, aten.randint_like.low_dtype), _integer),
    aten.bernoulli.p: _bernoulli,
    aten.exponential.default: _exponential,
    aten.cauchy.default: _cauchy,
    aten.geometric.default: _geometric,
    aten.log_normal.default: _log_normal,
}
RANDOM_OPS = frozenset({*_FILLS, aten.bernoulli.default, aten.native_dropout.default})


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=lambda axis: -hint(x.stride()[axis]))


def _is_dense(x: Tensor) -> bool:
    """Comparing symbolic sizes here leaves a guard, unless the answer holds for all of them."""
    reach = 1
    for axis in reversed(_memory_order(x)):
        if hint(x.shape[axis]) != 1 and x.stride(axis) != reach:
            return False
        reach *= x.shape[axis]
    return True
