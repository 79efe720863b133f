"""Telling the ops that are left to a library by design from those that no rule converts."""

from fx_fuser.compat.internals import OpOverload

_LIBRARY_NAMES = frozenset(
    {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "matmul", "linear", "_addmm_activation"}
)
_SORTS = ("sort", "topk")  # their rules take those that fit on chip
_LIBRARY_FAMILIES = ("_mm", "convolution", "conv_", "conv1d", "conv2d", "conv3d", "attention", "_fft_")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor")


def is_library_call(target: object) -> bool:
    """Whether the op is a matmul, a convolution, an attention, an FFT, a sort or a collective: a library's job."""
    if not isinstance(target, OpOverload):
        return False
    name = target.overloadpacket.__name__
    if target.namespace == "aten":
        return name in _LIBRARY_NAMES or name in _SORTS or any(family in name for family in _LIBRARY_FAMILIES)
    return is_collective(target)


def is_collective(target: object) -> bool:
    """Whether the op starts a collective, or waits for one."""
    return isinstance(target, OpOverload) and target.namespace in _COLLECTIVE_NAMESPACES
