"""Kernels from parts. Independent parts share a launch, each in its own range of blocks."""

import hashlib
import re
import struct
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.codegen.lower import Body
from fx_fuser.codegen.parameters import Size, Source
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index
from fx_fuser.ir.nodes import Node

_PARAMETER_BYTES = 3800  # CUDA allows 4 KB
_MAX_BODIES = 12  # distinct ones in a kernel, so that the cores share the compiling
_LIGHT_SHARED_BYTES = 8 << 10  # more than this costs the other parts occupancy
_NAME_OPS = 4
_UNSPOKEN = {"to_copy", "convert_element_type", "clone", "getitem"}


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    blocks: Index
    arguments: tuple[Source, ...]
    bodies: tuple[Body, ...]


def assemble(bodies: Sequence[Body], labels: Mapping[Node, str], facts: Facts) -> list[Launch]:
    """`labels` names the user's op behind each node."""
    return [_launch(group, labels) for group in _groups(bodies, facts)]


def _groups(bodies: Sequence[Body], facts: Facts) -> Iterator[list[Body]]:
    """A launch has one block size, and every part pays for the greediest one's registers and shared memory."""
    kinds: dict[object, list[Body]] = {}
    for place, body in enumerate(bodies):
        greedy = body.shared_bytes > _LIGHT_SHARED_BYTES and facts.hint(body.schedule.blocks) > 256
        alone = body.cluster > 1 or body.schedule.scheduler == "inner_outer"
        kinds.setdefault(place if alone else (body.schedule.threads, greedy), []).append(body)
    for kind in kinds.values():
        by_text: dict[str, list[Body]] = {}
        # The blocks that run longest go first.
        for body in sorted(kind, key=lambda body: not body.part.reductions):
            by_text.setdefault(_identity(body), []).append(body)
        group: list[Body] = []
        size = distinct = 0
        for twins in by_text.values():
            distinct += 1
            for body in twins:
                needed = struct.calcsize(_format(body)) + 8
                if group and (size + needed > _PARAMETER_BYTES or distinct > _MAX_BODIES):
                    yield group
                    group, size, distinct = [], 0, 1
                group.append(body)
                size += needed
        yield group


def _identity(body: Body) -> str:
    return f"{', '.join(map(str, body.parameters))}\n{body.text}"


def _format(body: Body) -> str:
    return "".join(parameter.format for parameter in body.parameters) + "0P"


def _launch(bodies: Sequence[Body], labels: Mapping[Node, str]) -> Launch:
    if len(bodies) == 1:
        (body,) = bodies
        functions, parameters, code = "", [str(parameter) for parameter in body.parameters], body.text
        signature = "".join(parameter.format for parameter in body.parameters)
        arguments = [parameter.source for parameter in body.parameters]
        comment = _comment(body, labels)
    else:
        functions, parameters, code, signature, arguments = _dispatch(bodies, labels)
        comment = f"// {len(bodies)} independent parts, each in its own range of blocks.\n"

    threads, occupancy = bodies[0].schedule.threads, min(body.schedule.occupancy for body in bodies)
    bounds = f"{threads}, {occupancy}" if occupancy else f"{threads}"
    declared = textwrap.fill("\0".join(p.replace(" ", "\1") for p in parameters).replace("\0", ", "), 112)
    declared = textwrap.indent(declared.replace("\1", " "), "    ")
    before = f'namespace fxf {{\n\n{functions}{comment}extern "C" __global__ void __launch_bounds__({bounds}) '
    after = f"(\n{declared}) {{\n  await_predecessor();\n  const int block = block_index();\n{code}\n}}\n\n}}  // namespace fxf\n"
    name = _name(bodies, labels, before + after)
    shared_bytes = max(body.shared_bytes for body in bodies)
    kernel = Kernel(name, before + name + after, signature, threads, shared_bytes, bodies[0].cluster)
    return Launch(kernel, ix.total(body.schedule.blocks for body in bodies), tuple(arguments), tuple(bodies))


def _dispatch(bodies: Sequence[Body], labels: Mapping[Node, str]) -> tuple[str, list[str], str, str, list[Source]]:
    """A function for each distinct body, and a kernel that finds each block's part in a table of arguments."""
    by_text: dict[str, list[Body]] = {}
    for body in bodies:
        by_text.setdefault(_identity(body), []).append(body)
    functions, parameters, code, signature = "", [], [], ""
    arguments: list[Source] = []
    end: Index = 0
    for number, twins in enumerate(by_text.values()):
        first, table = twins[0], f"parts{number}"
        fields = "".join(f"  {parameter};\n" for parameter in first.parameters)
        unpack = f"  const auto [{', '.join(parameter.name for parameter in first.parameters)}] = arguments;\n"
        functions += f"struct Arguments{number} {{\n{fields}}};\n\n{_comment(first, labels)}"
        functions += f"FXF_DEVICE void part{number}(const Arguments{number}& arguments, const int block) {{\n"
        functions += f"{unpack}{first.text}\n}}\n\n"
        parameters.append(f"const __grid_constant__ Parts<Arguments{number}, {len(twins)}> {table}")
        code += [
            f"  if ({table}.holds(block)) {{",
            f"    const int i = {table}.find(block);",
            f"    return part{number}({table}.arguments[i], block - {table}.bounds[i]);",
            "  }",
        ]
        signature += _format(first) * len(twins) + "i" * (len(twins) + 1) + "0P"
        arguments += [parameter.source for body in twins for parameter in body.parameters]
        arguments.append(Size(end))
        for body in twins:
            end += body.schedule.blocks
            arguments.append(Size(end))
    return functions, parameters, "\n".join(code), signature, arguments


def _ops(bodies: Sequence[Body], labels: Mapping[Node, str]) -> list[str]:
    """The user's ops, reduced to what is safe in a name or a comment."""
    found = (labels[node] for body in bodies for node in body.part.origins if node in labels)
    return list(dict.fromkeys(re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_") for label in found))


def _comment(body: Body, labels: Mapping[Node, str]) -> str:
    ops = textwrap.fill(f"Computes: {', '.join(_ops([body], labels)) or 'a copy'}", 112, subsequent_indent="  ")
    return textwrap.indent(f"{ops}\nSchedule: {body.schedule}", "// ") + "\n"


def _name(bodies: Sequence[Body], labels: Mapping[Node, str], text: str) -> str:
    ops = [op.removeprefix("native_") for op in _ops(bodies, labels) if op not in _UNSPOKEN] or ["copy"]
    return (
        "_".join(["fused", *ops[-_NAME_OPS:]])[:72].rstrip("_") + "_" + hashlib.sha256(text.encode()).hexdigest()[:12]
    )
