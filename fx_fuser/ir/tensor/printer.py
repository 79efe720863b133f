"""A fusion as text, for people: one line for each node."""

from collections.abc import Iterable, Mapping
from typing import assert_never

from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.reducers import Reducer
from fx_fuser.ir.tensor.nodes import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Fusion,
    Gather,
    Input,
    Iota,
    MatMul,
    Node,
    Output,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Sort,
    Where,
)


def format_fusion(fusion: Fusion) -> str:
    """Inputs are named by their position. In an index, `d0`, `d1`... are the axes of the value being defined."""
    inputs = dict.fromkeys((*fusion.inputs, *(node for node in fusion.nodes if isinstance(node, Input))))
    computed = [node for node in fusion.nodes if not isinstance(node, Input)]
    names: dict[Node, str] = {x: f"in{x.position}" for x in inputs}
    names |= {node: f"t{number}" for number, node in enumerate(computed)}

    lines = [f"{symbol} = size({position})" for symbol, position in fusion.sizes]
    for node, name in names.items():
        lines.append(f"{name}: {dtype_name(node.dtype)}[{_joined(node.shape)}] = {_definition(node, names)}")
    lines += [f"out{number} = {_destination(output, names)}" for number, output in enumerate(fusion.outputs)]
    return "\n".join(lines)


def _joined(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _member(reducer: Reducer, member: str) -> str:
    return f".{member}" if len(reducer.results) > 1 else ""


def _definition(node: Node, names: Mapping[Node, str]) -> str:
    operands = [names[operand] for operand in node.operands]
    match node:
        case Input(position=position, strides=strides):
            return f"scalar({position})" if strides is None else f"tensor({position}, strides=[{_joined(strides)}])"
        case Constant(value=value):
            return repr(value)
        case Iota(value=position):
            return f"iota({position})"
        case Elementwise(op=op):
            return f"{op}({_joined(operands)})"
        case Cast(bitwise=bitwise):
            return f"{'bitcast' if bitwise else 'cast'}({operands[0]})"
        case Where():
            return f"where({_joined(operands)})"
        case Reindex(index=index):
            return f"{operands[0]}[{_joined(index)}]"
        case Concat(axis=axis):
            return f"concat({_joined(operands)}, axis={axis})"
        case Gather():
            return f"gather({operands[0]}, at=[{_joined(operands[1:])}])"
        case Scatter(reducer=reducer):
            combine = f", by={reducer}" if reducer else ""
            return f"scatter({_joined(operands[:2])}, at=[{_joined(operands[2:])}]{combine})"
        case Reduce(reducer=reducer, axes=axes, member=member):
            return f"reduce({operands[0]}, by={reducer}, axes=[{_joined(axes)}]){_member(reducer, member)}"
        case Sort(order=order, axis=axis, member=member):
            return f"sort({operands[0]}, {order}={order.count}, axis={axis}){_member(order, member)}"
        case MatMul(alpha=alpha, beta=beta):
            return f"matmul({_joined(operands)}{'' if alpha == beta == 1 else f', {alpha=}, {beta=}'})"
        case Scan(reducer=reducer, axis=axis, member=member):
            return f"scan({operands[0]}, by={reducer}, axis={axis}){_member(reducer, member)}"
        case _:
            assert_never(node)


def _destination(output: Output, names: Mapping[Node, str]) -> str:
    if output.into is not None:
        return f"store({names[output.value]}, into=in{output.into.position})"
    return f"store({names[output.value]}, strides=[{_joined(output.strides)}])"
