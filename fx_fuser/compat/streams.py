"""How Dynamo writes streams into a graph: as numbers, in a table that it fills before each call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


def mended(target: Any) -> Any:
    """What to call for a node's target. torch's own ops on events refuse a `torch.cuda.Event`."""
    return {"streams.record_event": _record, "streams.wait_event": _wait}.get(
        str(target).removesuffix(".default"), target
    )


def _record(event_number: int, stream_number: int) -> None:
    event, stream = _event_and_stream(event_number, stream_number)
    event.record(stream)


def _wait(event_number: int, stream_number: int) -> None:
    event, stream = _event_and_stream(event_number, stream_number)
    event.wait(stream)


def _event_and_stream(event_number: int, stream_number: int) -> tuple[Any, torch.Stream]:
    event, stream = table.get_external_object_by_index(event_number), numbered_stream(stream_number)
    if isinstance(event, torch.cuda.Event):  # it takes only its own kind of stream
        identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        stream = torch.cuda.Stream(**identity)
    return event, stream


@contextmanager
def numbers_kept() -> Iterator[None]:
    """Put the table back afterwards. Compiling or calling another function empties it."""
    references = table.index_to_external_object_weakref  # a dict by number, and in later releases a list
    refill = references.update if isinstance(references, dict) else references.extend
    before, alive = references.copy(), list(table.keep_alive)
    try:
        yield
    finally:
        references.clear()
        refill(before)
        table.keep_alive[:] = alive
