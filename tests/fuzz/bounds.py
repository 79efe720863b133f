"""The oracle: eager on the CPU, with an interval around each element that holds every answer a kernel may give.

Most values are exact. IEEE arithmetic on equal inputs gives equal results, and a sum of small whole numbers is the
same in any order. An interval opens only at a sum that can round, at a library function, or inside a compound op.
"""

from dataclasses import dataclass
from itertools import product

import torch
from torch._decomp import decomposition_table
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.support.writing import add_into, negate

_ULPS = 4  # the error of a library function, or of one step of a compound op

# These round once, or not at all, and are monotonic in each argument on either side of zero.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "neg", "abs", "relu", "maximum", "minimum", "clamp", "clamp_min"}
_ARITHMETIC |= {"where", "masked_fill", "_to_copy", "copy", "fill", "sign", "sgn", "floor", "threshold_backward"}
_ARITHMETIC |= {"gt", "ge", "lt", "le", "clamp_max"}
_LIBRARY = {"div", "sqrt", "rsqrt", "reciprocal", "exp", "log", "log1p", "tanh", "sigmoid", "pow", "erf"}
# These only pick elements, so they grow with every input.
_PICKS = {"clone", "cat", "stack", "flip", "roll", "repeat", "constant_pad_nd", "tril", "triu", "amax", "amin"}
_PICKS |= {"slice_scatter", "select_scatter", "slice_backward", "select_backward", "diagonal_backward", "index_copy"}
_PICKS |= {"gather", "index", "index_select", "embedding", "scatter", "reflection_pad1d", "replication_pad1d"}
_SUMS = {"sum", "mean"}  # in float32 at least
_RUNNING_SUMS = {"cumsum", "scatter_add", "index_add", "index_put", "_index_put_impl", "embedding_dense_backward"}
_RUNNING_SUMS |= {"unfold_backward", "reflection_pad1d_backward", "replication_pad1d_backward"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}
_COMPOUND = {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "silu", "gelu"}
_COMPOUND |= {"native_layer_norm", "native_group_norm", "native_batch_norm", "silu_backward", "gelu_backward"}
_COMPOUND |= {"native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"}
_COMPOUND |= {"sigmoid_backward", "tanh_backward", "nll_loss_forward", "nll_loss_backward"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_empty_strided"}
_CUSTOM = {"negate": negate, "add_into": add_into}  # followed step by step, since they write to an argument


def _var_mean(x, dim=None, *, correction=None, keepdim=False):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dim, keepdim=True)
    freedom = x.numel() // max(1, mean.numel()) - (1 if correction is None else correction)
    variance = (wide - mean).pow(2).sum(dim, keepdim=keepdim) / max(0, freedom)
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


def _norm(x, order=2, dim=None, keepdim=False):
    return x.to(torch.promote_types(x.dtype, torch.float32)).pow(2).sum(dim, keepdim=keepdim).sqrt().to(x.dtype)


_FORMULAS = {
    "var_mean": _var_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda x, *args, **kwargs: _var_mean(x.to(_wide(x.dtype)), *args, **kwargs)[0].sqrt().to(x.dtype),
    "linalg_vector_norm": _norm,
}


def _wide(dtype):
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class Interval:
    low: torch.Tensor
    high: torch.Tensor

    @property
    def is_exact(self):
        return self.low is self.high

    def misses(self, x):
        x, low, high = (y.float() if y.itemsize == 1 else y for y in (x, self.low, self.high))  # fp8 has no order
        return ~(((x >= low) & (x <= high)) | (x.isnan() & low.isnan()))


class Bounds(TorchDispatchMode):
    """Keeps both ends for each storage that is not exact, so that views and writes through them need no rule."""

    def __init__(self):
        super().__init__()
        self._ends = {}
        self._relaxed = False

    def of(self, x):
        """The interval of a tensor, or None where nothing can be said, as after a comparison that may go either way."""
        ends = self._ends.get(StorageWeakRef(x.untyped_storage()), ())
        if ends == ():
            return Interval(x, x)
        return ends and Interval(*(end.as_strided(x.shape, x.stride(), x.storage_offset()) for end in ends))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.removesuffix("_")
        if self._relaxed:  # inside a formula the dispatcher no longer takes composite ops apart
            with self:
                if (results := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return results
        if name in _CUSTOM:
            with self:
                return _CUSTOM[name]._init_fn(*args, **kwargs)
        if op.is_view or name in _FILLS or name in ("_unsafe_view", "squeeze", "unsqueeze"):
            return op(*args, **kwargs)
        if op is torch.ops.aten.pow.Tensor_Scalar and args[1] == 3 and args[0].is_floating_point():
            with self:  # CUDA rounds each product of a cube to the dtype, where a CPU rounds float16 once
                return args[0] * args[0] * args[0]
        if op is torch.ops.aten.mul.Tensor and isinstance(args[1], torch.Tensor) and args[1].numel() == 1:
            dtype = torch.result_type(*args)
            if args[1].dtype != dtype:
                with self:  # CUDA rounds a single factor to the dtype, where a CPU keeps it wide
                    return args[0] * args[1].to(dtype)
        leaves, structure = tree_flatten((args, kwargs))
        intervals = {place: self.of(x) for place, x in enumerate(leaves) if isinstance(x, torch.Tensor)}

        def at(values):
            args, kwargs = tree_unflatten([values.get(place, x) for place, x in enumerate(leaves)], structure)
            return op(args[0].clone(), *args[1:], **kwargs) if op._schema.is_mutable else op(*args, **kwargs)

        if None in intervals.values():
            found = None
        elif name in _COMPOUND or name in _FORMULAS:
            found = self._compound(_FORMULAS.get(name) or decomposition_table[op], args, kwargs)
        elif name in _PRODUCTS and args[0].is_floating_point():
            found = [_product(op, list(intervals.values()), **kwargs)]
        else:
            found = self._primitive(name, at, intervals)
        results = op(*args, **kwargs)
        for place, result in enumerate(tree_leaves(results)):
            if isinstance(result, torch.Tensor) and found != "exact" and result.numel():
                self._record(result, found and found[place])
        return results

    def _primitive(self, name, at, intervals):
        exact = all(interval.is_exact for interval in intervals.values())
        floats = {place: x for place, x in intervals.items() if x.low.is_floating_point()}
        if exact and not self._relaxed and name in _ARITHMETIC:
            return "exact"
        if name in _SUMS | _RUNNING_SUMS:
            return [_sum(name, at, floats)] if floats else "exact"
        if name in _LIBRARY or (self._relaxed and floats and name in ("add", "sub", "rsub", "mul")):
            dtype = at({}).dtype
            if not dtype.is_floating_point:
                return "exact"
            ends = _corners(at, {p: Interval(x.low.double(), x.high.double()) for p, x in intervals.items()}, exact)
            return [_widened(ends, _ULPS * torch.finfo(_wide(dtype)).eps, dtype)]
        if exact:
            return "exact"
        if name in _ARITHMETIC:
            return [_corners(at, intervals, exact)]
        if name in _PICKS:
            return [Interval(*(at({p: getattr(x, end) for p, x in floats.items()}) for end in ("low", "high")))]
        return None

    def _compound(self, formula, args, kwargs):
        """Follow the formula step by step, each a little off, and allow the result one more unit."""
        outer, self._relaxed = self._relaxed, True
        with self:
            results = tree_leaves(formula(*args, **kwargs))
        self._relaxed = outer
        found = [self.of(x) if x is not None and x.is_floating_point() else None for x in results]
        return [x and _widened(x, torch.finfo(x.low.dtype).eps, x.low.dtype) for x in found]

    def _record(self, x, interval):
        key = StorageWeakRef(x.untyped_storage())
        if interval is not None and not interval.is_exact:
            if torch.equal(interval.low, interval.high):
                interval = Interval(interval.low, interval.low)
            elif not x.is_floating_point() or not _is_finite(interval):
                interval = None
        if interval is None or self._ends.get(key, ()) is None:
            self._ends[key] = None
        elif interval.is_exact and key not in self._ends:
            x.copy_(interval.low)
        else:
            whole = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
            self._ends.setdefault(key, (whole.clone(), whole.clone()))
            kept = self.of(x)
            kept.low.copy_(interval.low)
            kept.high.copy_(interval.high)


def _is_finite(interval):
    return bool(((interval.high.double() - interval.low.double()).isfinite() | (interval.low == interval.high)).all())


def _corners(at, intervals, exact):
    def points(x):
        if exact or x.is_exact or torch.equal(x.low, x.high):
            return [x.low]
        crosses_zero = ((x.low < 0) & (x.high > 0)).any()
        return [x.low, x.high, *([torch.zeros_like(x.low).clamp(x.low, x.high)] if crosses_zero else [])]

    choices = product(*map(points, intervals.values()))
    results = torch.stack([at(dict(zip(intervals, corner, strict=True))) for corner in choices])
    return Interval(results.amin(0), results.amax(0))


def _widened(interval, share, dtype):
    """Results below the normal range of float32 may be flushed to zero."""
    low, high = interval.low.double(), interval.high.double()
    slack = (share * torch.maximum(low.abs(), high.abs()) + torch.finfo(_wide(dtype)).tiny).nan_to_num(posinf=0)
    wider = Interval(
        torch.where(low >= 0, (low - slack).relu(), low - slack), high + slack * ((low != 0) | (high != 0))
    )
    return Interval(wider.low.to(dtype), wider.high.to(dtype))


def _sum(name, at, floats):
    """In any order, a sum of n terms is within n half-units of the sum of their magnitudes."""
    dtype = at({}).dtype
    eps = torch.finfo(_wide(dtype) if name in _SUMS else dtype).eps

    def of(term):
        return at({place: term(x) for place, x in floats.items()}).double()

    low = of(lambda x: x.low.double())
    magnitude = of(lambda x: torch.maximum(x.low.abs(), x.high.abs()).double().nan_to_num(posinf=0))
    whole = all(x.is_exact and not x.low.frac().nan_to_num().any() for x in floats.values())
    if name != "mean" and whole and bool((magnitude * eps <= 1).all()):
        exact = low.to(dtype)
        return Interval(exact, exact)
    count = of(lambda x: torch.ones_like(x.low, dtype=torch.float64))
    if name == "mean":
        count = _ULPS + (0 if whole else sum(x.low.numel() for x in floats.values()) / max(1, low.numel()))
    slack = count * eps * magnitude
    return Interval((low - slack).to(dtype), (of(lambda x: x.high.double()) + slack).to(dtype))


def _product(op, operands, **factors):
    """A matmul is a sum in float32 at least, which is rounded once, after its addend."""
    dtype, depth = operands[0].low.dtype, operands[-2].low.shape[-1]
    eps, sizes = torch.finfo(_wide(dtype)).eps, {name: abs(factor) for name, factor in factors.items()}
    middles = [(x.low.double() + x.high.double()) / 2 for x in operands]
    middle = op(*middles, **factors)
    least = op(*(x.abs().nan_to_num(posinf=0) for x in middles), **sizes)
    most = op(*(torch.maximum(x.low.abs(), x.high.abs()).double().nan_to_num(posinf=0) for x in operands), **sizes)
    whole = all(x.is_exact and not x.low.frac().nan_to_num().any() for x in operands)
    if whole and bool((2 * most * eps <= 1).all()):  # a factor may be a half
        exact = middle.to(dtype)
        return Interval(exact, exact)
    slack = most - least + (depth + _ULPS) * eps * most
    return Interval((middle - slack).to(dtype), (middle + slack).to(dtype))
