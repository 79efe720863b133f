"""The few ops that are taken apart before AOTAutograd decides what backward saves.

Most ops keep their node, and a rule converts it in one step, which is much quicker than tracing its parts. A norm is
decomposed because the partitioner can only save or recompute whole nodes: once the statistics are nodes of their
own, it saves those and recomputes the rest. A random op that eager builds from a plainer one is decomposed into
that. The decompositions give the dtypes and strides that eager gives.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fuser.compat.internals import OpOverload, get_decompositions
from fx_fuser.ir.dtypes import compute_dtype, is_narrow_float
from fx_fuser.options import is_emulating

aten = torch.ops.aten

# Rare ops whose stock decompositions round as eager does, and need only ops that have rules.
_STOCK = (
    aten._chunk_cat,
    aten._unsafe_masked_index,
    aten._unsafe_masked_index_put_accumulate,
    aten._weight_norm_interface,
    aten.addr,
    aten.block_diag,
    aten.linalg_cross,
    aten.mvlgamma,
    aten.renorm,
    aten.rot90,
)


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """The table to hand to AOTAutograd or `make_fx`."""
    scatters = {op: partial(_scatter_into_copy, op) for op in (aten.slice_scatter.default, aten.select_scatter.default)}
    return {**get_decompositions(_STOCK), **_COMPOUND, **_RANDOM, **_UNREADABLE, **scatters}  # type: ignore[dict-item]


def is_inside_compound(node: fx.Node) -> bool:
    """Whether the node is a step of a decomposed norm or softmax, where relaxed arithmetic is allowed."""
    return str(node.meta.get("original_aten")) in _COMPOUND_NAMES  # by name: FX stores a copy of the op


def _scatter_into_copy(op: OpOverload, base: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager lays an expanded base out in full. torch 2.11 traces the result as expanded too, which it cannot be."""
    layout = zip(base.shape, base.stride(), strict=True)
    is_expanded = any(statically_known_true(size > 1) and statically_known_true(step == 0) for size, step in layout)
    return op(base.clone(), *args, **kwargs) if is_expanded and not _is_empty(base) else NotImplemented


def _multinomial(odds: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    """Eager's own steps: the largest of the odds over exponential noise.

    On CUDA it asserts that the odds are finite, not negative and not all zero. Here bad odds put an index out of range.
    """
    if not (isinstance(count, int) and (count == 1 or not replacement)) or generator is not None:
        return NotImplemented
    if not (odds.is_cuda or is_emulating()) or not odds.is_floating_point() or odds.dim() not in (1, 2):
        return NotImplemented
    if count < 1 or _is_empty(odds) or not statically_known_true(count <= odds.shape[-1]):
        return NotImplemented
    odds = odds.detach()
    scores = odds / aten.exponential(torch.empty_like(odds))
    chosen = scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
    worst = torch.where((odds >= 0) & (odds < math.inf), (odds > 0).int(), 2).amax(-1, keepdim=True)
    return (chosen + torch.arange(1, device=odds.device)[(worst - 1).abs()]).contiguous()


def _normal_around(mean: Tensor, std: float = 1.0, *, generator: Any = None) -> Any:
    """Eager draws around zero, rounds, and adds the mean."""
    if generator is not None or not isinstance(std, int | float) or std < 0 or not mean.is_floating_point():
        return NotImplemented
    return aten.normal_functional(torch.empty_like(mean, memory_format=torch.contiguous_format), 0.0, std) + mean


def _dropout_of_all_or_nothing(x: Tensor, p: float, train: bool | None) -> Any:
    """These two cases draw no random number."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if isinstance(p, int | float) and p == 1:
        return torch.zeros_like(x), torch.zeros_like(x, dtype=torch.bool)
    return NotImplemented


def _weighted_bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """torch 2.11 traces the sums as int64, and a kernel would read them so. Here `bincount` gives only a length."""
    if weights is None or weights.dim() != 1:
        return NotImplemented
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    return torch.zeros_like(aten.bincount(x, None, minlength), dtype=dtype).index_add(0, x.long(), weights.to(dtype))


def _softmax(x: Tensor, dim: int, half_to_float: bool, take_log: bool = False) -> Any:
    if not torch.is_grad_enabled() or x.dim() == 0 or _is_empty(x):
        return NotImplemented
    wide = _widen(x)
    shifted = wide - wide.amax(dim, keepdim=True)
    weights = shifted.exp()
    norm = weights.sum(dim, keepdim=True)
    result = shifted - norm.log() if take_log else weights / norm
    return result.to(wide.dtype if half_to_float else x.dtype).contiguous()


def _layer_norm(x: Tensor, row_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if _is_empty(x):
        return NotImplemented
    wide = _widen(x)
    variance, mean = torch.var_mean(wide, list(range(-len(row_shape), 0)), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    y = _affine((wide - mean) * rstd, weight, bias)
    saved = _statistics_dtype(x, weight, bias)
    return y.to(x.dtype).contiguous(), mean.to(saved), rstd.to(saved)


def _rms_norm(x: Tensor, row_shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    wide = _widen(x)
    mean_square = (wide * wide).mean(list(range(-len(row_shape), 0)), keepdim=True)
    rstd = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return _affine(wide * rstd, weight, None).to(x.dtype).contiguous(), rstd.contiguous()


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    if _is_empty(x):
        return NotImplemented
    wide, width = _widen(x), channels // groups
    grouped = wide.unflatten(1, (groups, width))
    variance, mean = torch.var_mean(grouped, list(range(2, grouped.dim())), correction=0)
    rstd = (variance + eps).rsqrt()
    per_channel = (statistic[..., None].expand(-1, -1, width).reshape(batch, channels) for statistic in (mean, rstd))
    y = _normalize_channels(x, wide, *per_channel, weight=weight, bias=bias)
    saved = x.dtype if x.is_cuda else _statistics_dtype(x, weight, bias)
    return y, mean.to(saved), rstd.to(saved)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    """The result, the two statistics that backward gets, and the new running mean and variance."""
    wide, axes = _widen(x), [0, *range(2, x.dim())]
    saved = _statistics_dtype(x, weight, bias, running_mean)
    if training:
        variance, mean = torch.var_mean(wide, axes, correction=0)
    else:
        assert running_mean is not None and running_var is not None
        variance, mean = running_var.to(wide.dtype), running_mean.to(wide.dtype, copy=True)
    rstd = (variance + eps).rsqrt()
    y = _normalize_channels(x, wide, mean, rstd, weight=weight, bias=bias)
    if not training and not x.is_cuda:
        mean, rstd = x.new_zeros(0), x.new_zeros(0)
    if training and running_mean is not None and running_var is not None:
        count = math.prod(x.shape[axis] for axis in axes)
        running_mean = _blend(running_mean, mean, momentum)
        running_var = _blend(running_var, variance * count / (count - 1), momentum)
    return y, mean.to(saved), rstd.to(saved), running_mean, running_var


def _batch_norm_without_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *options)[:3]


def _batch_norm_in_evaluation(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Any:
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[:3]


def _batch_norm_with_update(x: Tensor, *arguments: Any) -> Any:
    """The newer spelling. Its fourth result is cuDNN's scratch space, which a fused backward does not read."""
    *tensors, momentum, eps = arguments
    results = _batch_norm(x, *tensors, training=True, momentum=momentum, eps=eps)  # type: ignore[misc]
    return *results[:3], x.new_empty(0, dtype=torch.uint8), *results[3:]


def _batch_norm_without_update(x: Tensor, *arguments: Any) -> Any:
    return *_batch_norm_in_evaluation(x, *arguments), x.new_empty(0, dtype=torch.uint8)


def _normalize_channels(
    x: Tensor, wide: Tensor, *statistics: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Apply a mean and an rstd whose last axis is the channel. A narrow result hides the cancellation in one fma."""
    mean, rstd = statistics

    def spread(per_channel: Tensor) -> Tensor:
        return per_channel.reshape(*per_channel.shape, *[1] * (x.dim() - 2))

    scale = _affine(rstd, weight, None)
    if is_narrow_float(x.dtype):
        return _affine(wide, spread(scale), spread(_affine(-mean, scale, bias))).to(x.dtype)
    return _affine(wide - spread(mean), spread(scale), None if bias is None else spread(bias))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None:
        return x if bias is None else x + bias
    return x * weight if bias is None else torch.addcmul(bias, x, weight)


def _blend(running: Tensor, latest: Tensor, momentum: float) -> Tensor:
    return torch.add(latest * momentum, running, alpha=1 - momentum).to(running.dtype)


def _widen(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def _is_empty(x: Tensor) -> bool:
    return any(isinstance(extent, int) and extent == 0 for extent in x.shape)


def _statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """CUDA saves statistics wide. The CPU saves them as it finds the parameters."""
    if x.is_cuda:
        return compute_dtype(x.dtype)
    return next((parameter.dtype for parameter in parameters if parameter is not None), x.dtype)


_RANDOM: dict[OpOverload, Callable[..., Any]] = {
    aten.multinomial.default: _multinomial,
    aten.normal.Tensor_float: _normal_around,
    aten.native_dropout.default: _dropout_of_all_or_nothing,
}
# Ops whose results a kernel could not read as they were traced.
_UNREADABLE: dict[OpOverload, Callable[..., Any]] = {
    aten._efficientzerotensor.default: aten.zeros.default,  # a gradient that is marked as zero, and has no memory
    aten.bincount.default: _weighted_bincount,
}
_COMPOUND: dict[OpOverload, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten._log_softmax.default: partial(_softmax, take_log=True),
    aten.native_layer_norm.default: _layer_norm,
    aten._fused_rms_norm.default: _rms_norm,
    aten.native_group_norm.default: _group_norm,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: _batch_norm_without_statistics,
    aten._native_batch_norm_legit_no_training.default: _batch_norm_in_evaluation,
    aten._batch_norm_with_update_functional.default: _batch_norm_with_update,
    aten._batch_norm_no_update.default: _batch_norm_without_update,
}
_COMPOUND_NAMES = frozenset(map(str, _COMPOUND))
