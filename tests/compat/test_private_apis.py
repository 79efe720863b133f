"""torch's private APIs change between releases, so only the modules in compat/ may touch them.

An ATen op whose name starts with an underscore is part of the graphs that we are given, and does not count.
"""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(tree):
    """The methods and attributes that a module defines."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(attr=name, ctx=ast.Store()):
                yield name
            case ast.AnnAssign(target=ast.Name(id=name)):
                yield name


def private_uses(tree):
    own = {*own_names(tree), "_replace"}  # that of a NamedTuple is public
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Attribute(value=ast.Name(id="aten" | "self")):
                continue
            case ast.Attribute(attr=name) if name not in own:
                paths = [name]
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                paths = [name]
            case _:
                continue
        yield from (path for path in paths if any(map(is_private, path.split("."))))


def test_only_compat_touches_private_apis_and_no_patch_is_a_mock():
    files = (path for folder in ("fx_fuser", "passes", "third_party") for path in (ROOT / folder).rglob("*.py"))
    trees = {path.resolve().relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in files}
    uses = {name: set(private_uses(tree)) for name, tree in trees.items()}
    assert {name: found for name, found in uses.items() if found and not name.startswith("fx_fuser/compat/")} == {}
    assert [name for name, tree in trees.items() if "/cli/" not in name and "unittest" in ast.dump(tree)] == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import torch._dynamo", ["torch._dynamo"]),
        ("from torch.utils import _pytree", ["torch.utils._pytree"]),
        ("torch._C.DispatchKey", ["_C"]),
        ("node.target._schema", ["_schema"]),
        ("getattr(target, '_schema', None)", ["_schema"]),
        ("aten._softmax.__name__", []),
        ("self._saved = other._saved", []),
    ],
)
def test_each_spelling_is_noticed(source, found):
    assert list(private_uses(ast.parse(source))) == found
