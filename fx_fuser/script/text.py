"""The text of a definition, and of a script that runs one. It is made of numbers and our own names, never of data."""

import math
import textwrap
from collections.abc import Iterable, Sequence

import torch

from fx_fuser.ir.layout import span

FORMAT = 1  # raised when scripts start to need something new; those of every earlier format must keep running
FORMAT_LINE = "# fx_fuser reproducer, format "

_SCRIPT = """\
{format_line}
import torch

from fx_fuser import DataType, FusionDefinition


{definition}


with FusionDefinition() as fd:
    nvfuser_fusion(fd)

device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = [
{inputs}]
outputs = fd.execute(inputs)
"""


def literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def call_text(results: Sequence[object], function: str, /, *arguments: object, **keywords: object) -> str:
    written = [*map(literal, arguments), *(f"{name}={literal(value)}" for name, value in keywords.items())]
    targets = f"{', '.join(map(repr, results))} = " if results else ""
    return f"{targets}fd.{function}({', '.join(written)})"


def definition_text(lines: Iterable[str]) -> str:
    return "def nvfuser_fusion(fd: FusionDefinition) -> None:\n" + textwrap.indent("\n".join(lines) or "pass", "    ")


def script_text(definition: str, inputs: Iterable[str]) -> str:
    listed = "".join(f"    {text},\n" for text in inputs)
    return _SCRIPT.format(format_line=f"{FORMAT_LINE}{FORMAT}", definition=definition, inputs=listed)


def tensor_text(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int, on_host: bool) -> str:
    """A made-up tensor with this layout. Integers are zero, the one value that is in range as any index."""
    device = '"cpu"' if on_host else "device"
    storage = f"{offset + span(shape, strides)}, device={device}"
    if dtype.is_floating_point:
        made = f"torch.randn({storage}).to({dtype})"
    elif dtype.is_complex:
        made = f"torch.randn({storage}, dtype={dtype})"
    else:
        made = f"(torch.rand({storage}) < 0.5)" if dtype == torch.bool else f"torch.zeros({storage}, dtype={dtype})"
    return f"{made}.as_strided({tuple(shape)}, {tuple(strides)}" + (f", {offset})" if offset else ")")
