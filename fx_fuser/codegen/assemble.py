"""Kernels from parts. Independent parts share a launch, each in its own range of blocks."""

import hashlib
import re
import struct
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from string import Template

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.codegen.lower import Body
from fx_fuser.codegen.parameters import MapSource, SizeSource, Source
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Buffer
from fx_fuser.ir.tensor.nodes import Node

_PARAMETER_BYTES = 3800  # CUDA allows 4 KB
_MAX_BODIES = 12  # distinct ones in a kernel, so that the cores share the compiling
_LIGHT_SHARED_BYTES = 8 << 10  # more than this costs the other parts occupancy
_NAME_OPS = 4
_UNSPOKEN = re.compile(
    r".*(copy|convert_element_type|clone|getitem|view|expand|permute|transpose|squeeze|slice|split).*|t"
)
_MATMUL = re.compile(r"(add)?(mm|mv)|b(add)?b?mm|dot|matmul|linear")  # these lead a name, since they take the time
_WIDTH = 112
_ROUNDS = 256  # in which interleaved parts take turns
# A kernel's first line, by whether its parts do their own waiting, and whether its successor may start early.
_HANDSHAKES = {
    (False, True): "  await_predecessor();\n",
    (False, False): "  wait_for_predecessor();\n",
    (True, True): "  release_successor();\n",
    (True, False): "",
}

# `$name` and `$parts` hold a digest of all the rest.
_KERNEL = """namespace fxf {{

{preamble}extern "C" __global__ void __launch_bounds__({bounds}) $name(
{parameters}) {{
{handshake}  const int block = {block};
{code}
}}

}}  // namespace fxf
"""
_PART = """struct Arguments{number} {{
{fields}
}};

{comment}FXF_DEVICE void part{number}(const Arguments{number}& arguments, const int block) {{
  const auto [{names}] = arguments;
{code}
}}

"""
_CASE = """  if (table{number}.holds(block)) {{
    const int i = table{number}.find(block);
    return $parts::part{number}(table{number}.arguments[i], block - table{number}.bounds[i]);
  }}"""


@dataclass(frozen=True, slots=True)
class _Entry:
    """The pieces of a kernel's text, and what the host passes to it."""

    preamble: str
    parameters: list[str]
    code: str
    signature: str
    arguments: list[Source]
    blocks: Index
    block: str = "block_index()"


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel with its grid and its arguments, and the parts that it runs."""

    kernel: Kernel
    blocks: Index
    arguments: tuple[Source, ...]
    bodies: tuple[Body, ...]

    @property
    def parts(self) -> list[Part]:
        return [body.part for body in self.bodies]

    @property
    def buffers(self) -> list[Buffer]:
        """Those that it is given, by a pointer or a tensor map."""
        sources = (x.matrices.buffer if isinstance(x, MapSource) else x for x in self.arguments)
        return [source for source in sources if isinstance(source, Buffer)]


def assemble(bodies: Sequence[Body], labels: Mapping[Node, str], facts: Facts, releases: bool) -> list[Launch]:
    """The launches that run these independent bodies. `labels` names the user's op behind each node.

    Each lets its successor start early, except the last unless it `releases`.
    """
    groups = list(_groups(bodies, facts))
    return [_launch(group, labels, releases or group is not groups[-1]) for group in groups]


def _groups(bodies: Sequence[Body], facts: Facts) -> Iterator[list[Body]]:
    """The bodies that can share each launch.

    A launch has one block size, and every part pays for the greediest one's registers and shared memory.
    """
    kinds: dict[object, list[Body]] = {}
    for place, body in enumerate(bodies):
        greedy = body.shared_bytes > _LIGHT_SHARED_BYTES and facts.hint(body.schedule.blocks) > 256
        appetite = "any" if body.schedule.interleaved else body.shared_bytes.bit_length() if greedy else 0
        alone = body.cluster > 1 or body.nest.columns is not None or body.schedule.feed
        kinds.setdefault(place if alone else (body.schedule.threads, appetite), []).append(body)
    for kind in kinds.values():
        group: list[Body] = []
        size = distinct = 0
        # The blocks that run longest go first.
        for twins in _twins(sorted(kind, key=lambda body: body.schedule.filler)):
            distinct += 1
            for body in twins:
                needed = struct.calcsize(_format(body)) + 8
                if group and (size + needed > _PARAMETER_BYTES or distinct > _MAX_BODIES):
                    yield group
                    group, size, distinct = [], 0, 1
                group.append(body)
                size += needed
        yield group


def _twins(bodies: Sequence[Body]) -> list[list[Body]]:
    """The bodies, with those of the same code together."""
    by_code: dict[tuple[str, ...], list[Body]] = {}
    for body in bodies:
        by_code.setdefault((body.text, *map(str, body.parameters)), []).append(body)
    return list(by_code.values())


def _format(body: Body) -> str:
    return "".join(parameter.format for parameter in body.parameters) + "0P"


def _launch(bodies: Sequence[Body], labels: Mapping[Node, str], releases: bool) -> Launch:
    if any(body.waits_itself for body in bodies):
        bodies = [
            body if body.waits_itself else replace(body, text=_HANDSHAKES[False, False] + body.text) for body in bodies
        ]
    entry = _single(bodies[0], labels) if len(bodies) == 1 else _dispatch(bodies, labels)
    threads, occupancy = bodies[0].schedule.launched_threads, min(body.schedule.occupancy for body in bodies)
    template = Template(
        _KERNEL.format(
            preamble=entry.preamble,
            handshake=_HANDSHAKES[any(body.waits_itself for body in bodies), releases],
            bounds=f"{threads}, {occupancy}" if occupancy else threads,
            parameters=_wrapped(entry.parameters),
            block=entry.block,
            code=entry.code,
        )
    )
    digest = hashlib.sha256(template.template.encode()).hexdigest()[:12]
    name = f"{_title(bodies, labels)}_{digest}"
    source = template.substitute(name=name, parts=f"parts_{digest}")
    shared_bytes = max(body.shared_bytes for body in bodies)
    kernel = Kernel(name, source, entry.signature, threads, shared_bytes, bodies[0].cluster)
    return Launch(kernel, entry.blocks, tuple(entry.arguments), tuple(bodies))


def _single(body: Body, labels: Mapping[Node, str]) -> _Entry:
    signature = "".join(parameter.format for parameter in body.parameters)
    sources = [parameter.source for parameter in body.parameters]
    parameters = list(map(str, body.parameters))
    return _Entry(_comment(body, labels), parameters, body.text, signature, sources, body.schedule.blocks)


def _dispatch(bodies: Sequence[Body], labels: Mapping[Node, str]) -> _Entry:
    """A function for each distinct body, and a kernel that finds each block's part in a table of arguments."""
    functions, parameters, cases, signature = "", [], [], ""
    arguments: list[Source] = []
    end: Index = 0
    for number, twins in enumerate(_twins(bodies)):
        first = twins[0]
        functions += _PART.format(
            number=number,
            fields="\n".join(f"  {parameter};" for parameter in first.parameters),
            comment=_comment(first, labels),
            names=", ".join(parameter.name for parameter in first.parameters),
            code=first.text,
        )
        parameters.append(f"const __grid_constant__ Parts<$parts::Arguments{number}, {len(twins)}> table{number}")
        cases.append(_CASE.format(number=number))
        signature += _format(first) * len(twins) + "i" * (len(twins) + 1) + "0P"
        arguments += [parameter.source for body in twins for parameter in body.parameters]
        arguments.append(SizeSource(end))
        for body in twins:
            end += body.schedule.blocks
            arguments.append(SizeSource(end))
    comment = f"// {len(bodies)} independent parts, each in its own range of blocks.\n"
    preamble = f"namespace $parts {{\n\n{functions}}}  // namespace $parts\n\n{comment}"
    entry = _Entry(preamble, parameters, "\n".join(cases), signature, arguments, end)
    if not all(body.schedule.interleaved for body in bodies):
        return entry
    slots = ix.total(ix.ceil_div(body.schedule.blocks, _ROUNDS) for body in bodies)
    tables = ", ".join(f"table{number}" for number in range(len(cases)))
    return replace(entry, blocks=_ROUNDS * slots, block=f"interleaved<{_ROUNDS}>(block_index(), {tables})")


def _wrapped(parameters: Sequence[str]) -> str:
    lines = ["   "]
    for parameter in parameters:
        if len(lines[-1]) + len(parameter) > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {parameter},"
    return "\n".join(lines).removesuffix(",")


def _ops(bodies: Sequence[Body], labels: Mapping[Node, str]) -> list[str]:
    """The user's ops in their order, reduced to what is safe in a name or a comment."""
    computed = {node for body in bodies for node in body.part.origins}
    found = (label for node, label in labels.items() if node in computed)
    return list(dict.fromkeys(re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_") for label in found))


def _comment(body: Body, labels: Mapping[Node, str]) -> str:
    ops = textwrap.fill(f"Computes: {', '.join(_ops([body], labels)) or 'a copy'}", _WIDTH, subsequent_indent="  ")
    return textwrap.indent(f"{ops}\nSchedule: {body.schedule}", "// ") + "\n"


def _title(bodies: Sequence[Body], labels: Mapping[Node, str]) -> str:
    ops = [op.removeprefix("native_") for op in _ops(bodies, labels) if not _UNSPOKEN.fullmatch(op)] or ["copy"]
    matmuls = [op for op in ops if _MATMUL.fullmatch(op)]
    ops = list(dict.fromkeys([*matmuls, *ops]))
    return "_".join(["fused", *ops[:_NAME_OPS]])[:72].rstrip("_")
