"""What the author of a definition holds: names for the results of its statements."""

from collections.abc import Callable, Iterator
from typing import Any

from fx_fuser.definition.errors import DefinitionError, missing
from fx_fuser.script.datatype import DataType

Recorder = Callable[..., Any]  # adds a statement: it takes a path after `fd.`, and then that function's arguments


def _method(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Handle", *others: object, **keywords: object) -> Any:
        return self.record(f"ops.{op}", *((*others, self) if reflected else (self, *others)), **keywords)

    return method


class Handle:
    """The name of one result in a definition, such as `T3`."""

    def __init__(self, record: Recorder, index: int) -> None:
        self.record, self.index = record, index

    def __repr__(self) -> str:
        return f"{type(self).__name__[0]}{self.index}"

    def __getattr__(self, name: str) -> Any:
        raise missing(f"{type(self).__name__}.{name}")


class Number(Handle):
    """Python's operators are nvFuser's ops, so `/` on integers truncates and `==` makes a statement."""

    def __init__(self, record: Recorder, index: int, dtype: DataType, ndim: int) -> None:
        super().__init__(record, index)
        self._dtype, self.ndim = dtype, ndim

    def dtype(self) -> DataType:
        return self._dtype

    def is_tensor(self) -> bool:
        return isinstance(self, Tensor)

    def __bool__(self) -> bool:
        raise DefinitionError(f"{self} has no value until the definition is executed, so Python cannot branch on it")

    __hash__ = Handle.__hash__
    __abs__, __neg__, __invert__ = _method("abs"), _method("neg"), _method("bitwise_not")
    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", reflected=True)
    __mod__, __rmod__ = _method("mod"), _method("mod", reflected=True)
    __pow__, __rpow__ = _method("pow"), _method("pow", reflected=True)
    __and__, __or__, __xor__ = _method("bitwise_and"), _method("bitwise_or"), _method("bitwise_xor")
    __lshift__, __rshift__ = _method("bitwise_left_shift"), _method("bitwise_right_shift")
    __eq__, __ne__ = _method("eq"), _method("ne")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")


class Scalar(Number):
    """A number that is known on the host."""


class Tensor(Number):
    """The handle of a tensor."""

    shape, size = _method("shape"), _method("size")


class Vector(Handle):
    """A list of integer scalars, such as a shape."""

    def __init__(self, record: Recorder, index: int, size: int) -> None:
        super().__init__(record, index)
        self.size = size

    at = __getitem__ = _method("at")

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Scalar]:
        return (self[place] for place in range(self.size))
