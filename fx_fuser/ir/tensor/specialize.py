"""Narrowing a fusion to the calls that one variant serves."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape, Symbol
from fx_fuser.ir.tensor.build import normal_strides
from fx_fuser.ir.tensor.nodes import Fusion, Input, Iota, Node, Output, Reindex, axes_of


def specialize(
    fusion: Fusion, sizes: Mapping[Symbol, Index], empty: Collection[Index] = ()
) -> tuple[Fusion, dict[Node, Node]]:
    """The fusion with these sizes put in for symbols and zero for the `empty` extents, and what became of each node."""
    new: dict[Node, Node] = {}

    def substitute(shape: Shape, values: Mapping[Symbol, Index] = sizes) -> Shape:
        return tuple(ix.substitute(x, values) for x in shape)

    for node in (*fusion.inputs, *fusion.nodes):
        shape = substitute(tuple(0 if extent in empty else extent for extent in node.shape))
        at = {**sizes, **{old: axis.expr for old, axis in zip(axes_of(node.shape), axes_of(shape), strict=True)}}
        changes: dict[str, Any] = {"shape": shape, "operands": tuple(new[operand] for operand in node.operands)}
        match node:
            case Input(strides=strides) if strides is not None:
                changes["strides"] = normal_strides(shape, substitute(strides))
            case Iota(value=value):
                changes["value"] = ix.substitute(value, at)
            case Reindex(index=index):
                changes["index"] = substitute(index, at)
        new[node] = type(node)(*(changes.get(field.name, getattr(node, field.name)) for field in fields(node)))

    inputs = tuple(node for node in map(new.get, fusion.inputs) if isinstance(node, Input))
    by_position = {node.position: node for node in inputs}
    outputs = tuple(
        Output(new[output.value], substitute(output.strides), output.into and by_position[output.into.position])
        for output in fusion.outputs
    )
    return Fusion(inputs, outputs), new
