"""How Dynamo writes streams into a graph: as numbers, in a table that it fills before each call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx
from torch._dynamo import graph_bytecode_inputs as table


def stream_number(node: fx.Node) -> int | None:
    """The number of the stream whose `with` block the node was traced in, if any."""
    return (node.meta.get("custom") or {}).get("stream")


def forget_stream(node: fx.Node) -> None:
    if stream_number(node) is not None:
        node.meta["custom"] = {name: mark for name, mark in node.meta["custom"].items() if name != "stream"}


def numbered_stream(number: int) -> torch.Stream:
    return table.get_external_object_by_index(number)


@contextmanager
def numbers_kept() -> Iterator[None]:
    """Put the table back afterwards. Compiling or calling another function empties it."""
    references = dict(table.index_to_external_object_weakref)
    alive = list(table.keep_alive)
    try:
        yield
    finally:
        table.index_to_external_object_weakref.clear()
        table.index_to_external_object_weakref.update(references)
        table.keep_alive[:] = alive
