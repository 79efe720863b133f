"""One of Dynamo's graphs as JSON, which names nothing but torch's and the user's functions.

A graph is a list of `[op, target, args, kwargs]`. A value that JSON lacks is `{kind: content}`, so `x[:, 2].float()` is

    ["call_function", {"name": "_operator:getitem"}, [{"node": 0}, {"tuple": [{"slice": [null, null, null]}, 2]}], {}]
    ["call_method", "float", [{"node": 1}], {}]

This is part of the format of saved programs. Add kinds, and change none.
"""

import enum
import sys
from functools import reduce
from importlib import import_module
from typing import Any

import torch
from torch import fx

from fx_fuser.compat.internals import HigherOrderOperator, OpOverload, OpOverloadPacket


class NotPortable(Exception):
    """The graph holds something that another process could not find by a name."""


def write_graph(gm: fx.GraphModule) -> list[Any]:
    numbers = {node: number for number, node in enumerate(gm.graph.nodes)}

    def write(x: Any) -> Any:
        match x:
            case enum.Enum():
                return {"name": f"{_name(type(x))}.{x.name}"}
            case None | bool() | int() | float() | str():
                return x
            case fx.Node():
                return {"node": numbers[x]}
            case fx.GraphModule():
                return {"graph": write_graph(x)}
            case list():
                return list(map(write, x))
            case tuple():
                return {"tuple": list(map(write, x))}
            case dict():
                return {"dict": [[write(key), write(value)] for key, value in x.items()]}
            case slice():
                return {"slice": write([x.start, x.stop, x.step])}
            case complex():
                return {"complex": [x.real, x.imag]}
            case torch.device():
                return {"device": str(x)}
        return {"name": _name(x)}

    def target(node: fx.Node) -> Any:
        if node.op in ("get_attr", "call_module"):
            return write(_follow(gm, str(node.target)))
        return write(node.target) if node.op.startswith("call") else None

    return [
        [node.op, target(node), write(list(node.args)), {key: write(x) for key, x in node.kwargs.items()}]
        for node in gm.graph.nodes
    ]


def read_graph(rows: list[Any]) -> fx.GraphModule:
    graph, nodes, attributes = fx.Graph(), list[fx.Node](), dict[str, Any]()
    readers: dict[str, Any] = {
        "node": nodes.__getitem__,
        "graph": read_graph,
        "tuple": lambda items: tuple(read(items)),
        "dict": lambda pairs: dict(read(pairs)),
        "slice": lambda ends: slice(*read(ends)),
        "complex": lambda parts: complex(*parts),
        "device": torch.device,
        "name": _find,
    }

    def read(x: Any) -> Any:
        if isinstance(x, dict):
            ((kind, content),) = x.items()
            return readers[kind](content)
        return list(map(read, x)) if isinstance(x, list) else x

    for op, written, args, kwargs in rows:
        target = read(written) if op.startswith("call_") and op != "call_module" else f"{op}_{len(nodes)}"
        if op in ("get_attr", "call_module"):
            attributes[target] = read(written)
        nodes.append(graph.create_node(op, target, tuple(read(args)), {key: read(x) for key, x in kwargs.items()}))
    return fx.GraphModule(attributes, graph)


def _name(x: Any) -> str:
    """A module and a path within it, as in "torch:ops.aten.add.Tensor"."""
    if x is ...:
        return "builtins:Ellipsis"
    if isinstance(x, torch.dtype | torch.layout | torch.memory_format):
        return str(x).replace(".", ":")
    if isinstance(x, OpOverload | OpOverloadPacket):
        return f"torch:ops.{x}"
    if isinstance(x, HigherOrderOperator):
        if "triton" in x.name():
            raise NotPortable("it launches a Triton kernel, which has only a number in this process")
        return f"torch:ops.higher_order.{x.name()}"
    module = getattr(x, "__module__", None) or getattr(getattr(x, "__objclass__", None), "__module__", None)
    for path in (getattr(x, "__qualname__", ""), getattr(x, "__name__", "")):
        if module in sys.modules and _follow(sys.modules[module], path) is x:
            return f"{module}:{path}"
    raise NotPortable(f"it holds {getattr(x, '__name__', None) or f'a {type(x).__name__}'}")


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    if (found := _follow(import_module(module), path)) is None:
        raise NotPortable(f"it names {module}.{path}, which this process lacks")
    return found


def _follow(root: Any, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)
