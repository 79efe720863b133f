"""Rewrites that move work out of library calls, and into the kernels around them.

They run before the graph is split into forward and backward. Every node keeps its value and layout.
"""

from typing import Any

import torch
from torch import fx

from fx_fuser.compat.internals import OpOverload
from fx_fuser.passes.convert.sizes import hint
from fx_fuser.passes.graph.editing import become, insert, traced

aten = torch.ops.aten

# TMA takes only rows that start at multiples of 16 bytes. It is quicker with whole sectors, and quickest with lines.
_ALIGNED, _BETTER_ALIGNED = 8, (64, 16)  # elements
# An estimate of the work that makes padding pay: this much for each byte copied, and this much for the launches.
_OPERATIONS_PER_BYTE = 200
_LEAST_OPERATIONS = 4e9


def rewrite_library_calls(graph: fx.Graph, device_type: str) -> None:
    """Pad badly aligned matmuls, and take the bias and its gradient out of convolutions."""
    padded: dict[tuple[fx.Node, tuple[int, ...]], fx.Node] = {}
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and _runs_on(node, device_type):
            _pad_matmul(node, padded)
        elif node.target is aten.convolution.default and _runs_on(node, device_type):
            _split_bias(node)
        elif node.target is aten.convolution_backward.default and _runs_on(node, device_type):
            _split_bias_gradient(node)


def _runs_on(node: fx.Node, device_type: str) -> bool:
    tensors = [x for source in node.all_input_nodes if isinstance(x := source.meta.get("val"), torch.Tensor)]
    return all(x.device.type == device_type and x.layout == torch.strided and x.is_floating_point() for x in tensors)


def _split_bias(node: fx.Node) -> None:
    """Make a convolution's bias an `add` of its own, which can fuse with what follows.

    The bits stay, because eager too adds cuDNN's bias in a separate kernel. Its depthwise kernel adds the bias before
    it rounds, so that one is left alone.
    """
    x, weight, bias, *settings = node.args
    result = node.meta["val"]
    is_depthwise = settings[-1] != 1 and hint(traced(weight).shape[1]) == 1 and hint(result.stride(-1)) == 1
    if bias is None or is_depthwise:
        return
    with node.graph.inserting_before(node):
        plain = node.graph.call_function(aten.convolution.default, (x, weight, None, *settings))
    with result.fake_mode:
        plain.meta = {**node.meta, "val": result.new_empty_strided(result.shape, result.stride())}
    become(node, aten.add.Tensor, plain, insert(node, aten.view.default, bias, [-1] + [1] * (result.dim() - 2)))


def _split_bias_gradient(node: fx.Node) -> None:
    """Make the gradient of a convolution's bias a `sum` of its own, which can share another kernel's read."""
    gradient, *_, wanted = node.args
    assert isinstance(wanted, list | tuple)
    if not wanted[2]:
        return
    for user in [user for user in node.users if user.args[1] == 2]:
        become(user, aten.sum.dim_IntList, gradient, [0, *range(2, traced(gradient).dim())])
    node.update_arg(len(node.args) - 1, [*wanted[:2], False])
    node.meta["val"] = (*node.meta["val"][:2], None)
    if not node.users:
        node.graph.erase_node(node)


def _pad_matmul(node: fx.Node, padded: dict[tuple[fx.Node, tuple[int, ...]], fx.Node]) -> None:
    """Pad a large 16-bit matmul's operands with zeros to aligned sizes, and cut the result back.

    The padding fuses into what makes the operands, and the cut into what reads the result.
    """
    *bias, left, right = node.args
    sizes = (*traced(left).shape, traced(right).shape[1])
    rows, depth, columns = extra = _padding(left, right)
    if not any(extra) or node.meta["val"].itemsize != 2:
        return
    m, k, n = map(hint, sizes)
    copied = m * k * bool(rows or depth) + k * n * bool(depth or columns) + m * n * bool(rows or columns)
    if 2 * m * k * n < _OPERATIONS_PER_BYTE * 2 * copied + _LEAST_OPERATIONS:
        return

    def pad(operand: Any, *amounts: int) -> Any:
        """The operand padded in the order of its memory, so that a matrix and its transpose share one copy."""
        if not any(amounts):
            return operand
        if _is_column_major(operand):
            return insert(node, aten.t.default, pad(_transposed(operand, node), *reversed(amounts)))
        operand = _without_double_transposes(operand)
        if (operand, amounts) not in padded:
            sides = [side for amount in reversed(amounts) for side in (0, amount)]
            padded[operand, amounts] = insert(node, aten.constant_pad_nd.default, operand, sides)
        return padded[operand, amounts]

    operands = [pad(left, rows, depth), pad(right, depth, columns)]
    for addend in bias:
        shape = traced(addend).shape
        amounts = (rows, columns)[2 - len(shape) :]
        operands.insert(0, pad(addend, *(more * (hint(size) != 1) for more, size in zip(amounts, shape, strict=True))))
    assert isinstance(node.target, OpOverload)
    result = insert(node, node.target, *operands, **node.kwargs)
    for axis, (more, size) in enumerate([(rows, sizes[0]), (columns, sizes[2])]):
        result = insert(node, aten.slice.Tensor, result, axis, 0, size) if more else result
    if rows or columns:
        become(node, aten.clone.default, result, memory_format=torch.contiguous_format)
    else:
        node.args = result.args
        node.graph.erase_node(result)


def _padding(left: Any, right: Any) -> tuple[int, int, int]:
    """What to add to the rows, the depth and the columns. Only an extent that runs along memory matters."""
    sizes = (*traced(left).shape, traced(right).shape[1])
    along_memory = {0 if _is_column_major(left) else 1, 1 if _is_column_major(right) else 2, 2}
    rows, depth, columns = (_shortfall(size) if axis in along_memory else 0 for axis, size in enumerate(sizes))
    return rows, depth, columns


def _shortfall(size: int | torch.SymInt) -> int:
    """What to add to a size to align it, as well as a sixteenth more allows: 4 to 100, 5 to 299, and 47 to 50257."""
    if not isinstance(size, int) or size % _ALIGNED == 0 or size == 1:
        return 0
    return -size % next((multiple for multiple in _BETTER_ALIGNED if size >= 16 * multiple), _ALIGNED)


def _is_column_major(matrix: Any) -> bool:
    strides = [hint(stride) for stride in traced(matrix).stride()]
    return len(strides) == 2 and strides[0] == 1 and strides[1] > 1


def _is_transpose(node: fx.Node) -> bool:
    is_swap = node.target is aten.permute.default and node.args[1] == [1, 0]
    return node.target is aten.t.default or is_swap


def _transposed(matrix: fx.Node, before: fx.Node) -> fx.Node:
    return matrix.all_input_nodes[0] if _is_transpose(matrix) else insert(before, aten.t.default, matrix)


def _without_double_transposes(matrix: fx.Node) -> fx.Node:
    while _is_transpose(matrix) and _is_transpose(matrix.all_input_nodes[0]):
        matrix = matrix.all_input_nodes[0].all_input_nodes[0]
    return matrix
