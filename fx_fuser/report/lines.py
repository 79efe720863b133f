"""The user's lines behind a graph's nodes."""

import os
import re
from collections.abc import Iterable

import torch
from torch import fx

from fx_fuser.report.steps import SourceLine

_FRAME = re.compile(r'^ *File "(.*?)", line (\d+), in [^\n]*(?:\n    ([^\n]*))?', re.MULTILINE | re.DOTALL)
_TORCH = os.path.dirname(torch.__file__) + os.sep


def source_lines(nodes: Iterable[fx.Node]) -> tuple[SourceLine, ...]:
    return tuple(dict.fromkeys(line for node in nodes if (line := _line(node.meta.get("stack_trace") or ""))))


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH)


def _line(stack_trace: str) -> SourceLine | None:
    """The innermost frame outside torch, or else the innermost."""
    frames = [SourceLine(file, int(number), text.strip()) for file, number, text in _FRAME.findall(stack_trace)]
    users = [frame for frame in frames if not is_torchs(frame.file)]
    return (users or frames)[-1] if frames else None
