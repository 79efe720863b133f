"""Any fusion as a definition: a line for each node, in `fd.ops` where nvFuser has the op, and in `fd.ir` where not."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import assert_never

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape, Symbol
from fx_fuser.ir.tensor import nodes
from fx_fuser.ir.tensor.nodes import Fusion, Input, Node, Output
from fx_fuser.ir.tensor.specialize import specialize
from fx_fuser.runtime.arguments import argument_count, size_sources
from fx_fuser.script.datatype import DataType
from fx_fuser.script.text import call_text, definition_text, literal, script_text, tensor_text

_SOME_SIZE = 8  # for a symbol whose value was not recorded
# On operands of one type, each of these means in `fd.ops` just what it means in the IR.
_IN_NVFUSER = frozenset(
    """
    add sub mul div neg abs reciprocal pow fmod remainder eq ne lt le maximum minimum
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
    floor ceil trunc round sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan tanh erf erfc sigmoid silu
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True, slots=True)
class _Name:
    """Text that is printed as it stands, with no quotes."""

    text: str

    def __repr__(self) -> str:
        return self.text


def as_definition(fusion: Fusion) -> str:
    return definition_text(_lines(fusion))


def as_script(fusion: Fusion, sizes: Mapping[Symbol, int] | None = None, misaligned: Collection[int] = ()) -> str:
    """The definition, run on made-up inputs of these sizes. `misaligned` names those that start off a boundary."""
    sizes = sizes or dict.fromkeys(size_sources(fusion), _SOME_SIZE)
    inputs = ["1"] * argument_count(fusion)
    for node in fusion.inputs:
        if node.strides is None:
            inputs[node.position] = literal(1.0 if node.dtype.is_floating_point else 1)
        else:
            shape, strides = ([ix.evaluate(x, sizes) for x in xs] for xs in (node.shape, node.strides))
            inputs[node.position] = tensor_text(shape, strides, node.dtype, int(node.position in misaligned), False)
    for symbol, position in fusion.sizes:
        inputs[position] = literal(sizes[symbol])
    return script_text(as_definition(fusion), inputs)


def _lines(original: Fusion) -> Iterator[str]:
    sources = size_sources(original)
    renamed = {symbol: ix.size_symbol(f"s{number}", symbol.low) for number, symbol in enumerate(sources)}
    fusion, _ = specialize(original, {old: new.expr for old, new in renamed.items()})

    inputs = {node.position: node for node in fusion.inputs}
    arguments = []
    for position in range(argument_count(original)):
        node = inputs.get(position)
        dtype = DataType(node.dtype) if node else DataType.Int
        if node and node.strides is not None:
            arguments.append(_Name(f"T{position}"))
            shape = [size if isinstance(size, int) else -1 for size in node.shape]
            yield call_text(arguments[-1:], "define_tensor", shape=shape, dtype=dtype)
        else:
            arguments.append(_Name(f"S{position}"))
            yield call_text(arguments[-1:], "define_scalar", None, dtype=dtype)

    for symbol, (position, kind, axis) in sources.items():
        where = {} if kind == "value" else {kind: axis}
        yield call_text((), "ir.let", renamed[symbol].name, arguments[position], **where)
    names: dict[Node, _Name] = {node: arguments[position] for position, node in inputs.items()}
    for node in inputs.values():
        if not all(isinstance(size, int) for size in node.shape):
            yield call_text((), "ir.expect", names[node], shape=_formulas(node.shape))

    computed = (node for node in fusion.nodes if not isinstance(node, Input))
    for number, value in enumerate(computed, len(arguments)):
        names[value] = _Name(f"T{number}")
        yield _node_line(value, names)
    yield from (_output_line(output, names) for output in fusion.outputs)


def _formula(x: Index) -> int | str:
    return x if isinstance(x, int) else str(x)


def _formulas(shape: Shape) -> list[int | str]:
    return [_formula(x) for x in shape]


def _node_line(node: nodes.Computed, names: Mapping[Node, _Name]) -> str:
    def line(function: str, /, *arguments: object, **keywords: object) -> str:
        return call_text([names[node]], function, *arguments, **keywords)

    operands, shape, dtype = [names[x] for x in node.operands], _formulas(node.shape), DataType(node.dtype)
    match node:
        case nodes.Constant(value=value):
            return line("ir.constant", value, shape=shape, dtype=dtype)
        case nodes.Iota(value=position):
            return line("ir.iota", _formula(position), shape=shape)
        case nodes.Elementwise(op=op):
            return line(f"ops.{op}", *operands) if op.name in _IN_NVFUSER else line("ir.apply", op.name, operands)
        case nodes.Cast(bitwise=bitwise):
            return line("ir.bitcast" if bitwise else "ops.cast", *operands, dtype=dtype)
        case nodes.Where():
            return line("ops.where", *operands)
        case nodes.Reindex(index=index):
            return line("ir.reindex", *operands, shape=shape, index=_formulas(index))
        case nodes.Concat(axis=axis):
            return line("ops.cat", operands, dim=axis)
        case nodes.Gather():
            return line("ir.gather", operands[0], at=operands[1:])
        case nodes.Scatter(reducer=reducer):
            return line("ir.scatter", *operands[:2], at=operands[2:], by=reducer and reducer.name)
        case nodes.Reduce(reducer=reducer, axes=axes, member=member):
            return line("ir.reduce", *operands, by=reducer.name, dims=axes, member=member)
        case nodes.Sort(order=order, axis=axis, member=member):
            return line("ir.sort", *operands, dim=axis, count=order.count, descending=order.descending, member=member)
        case nodes.MatMul(alpha=alpha, beta=beta):
            return line("ir.matmul", *operands, alpha=alpha, beta=beta)
        case nodes.Scan(reducer=reducer, axis=axis):
            return line("ir.scan", *operands, by=reducer.name, dim=axis)
        case _:
            assert_never(node)


def _output_line(output: Output, names: Mapping[Node, _Name]) -> str:
    if output.into is not None:
        return call_text((), "add_output", names[output.value], alias_input=names[output.into])
    return call_text((), "ir.output", names[output.value], strides=_formulas(output.strides))
