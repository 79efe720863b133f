"""What a part's code takes from the host."""

from dataclasses import dataclass

import torch

from fx_fuser.codegen.kernel import TENSOR_MAP_BYTES
from fx_fuser.ir.dtypes import C_NAMES, compute_dtype
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.product import Matrices
from fx_fuser.ir.loop.scalars import Argument, Buffer

_SCALAR_FORMATS = {"bool": "?", "u8": "B", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "float": "f", "double": "d"}


@dataclass(frozen=True, slots=True)
class SizeSource:
    """A symbolic size that the host works out and passes as an integer."""

    value: Index


@dataclass(frozen=True, slots=True)
class DivisorSource:
    """A size that the kernel divides by. The host passes a multiplier and a shift with it, which are faster."""

    value: Index


@dataclass(frozen=True, slots=True)
class MapSource:
    """An operand that TMA copies. The host passes a tensor map of it."""

    matrices: Matrices


Source = Buffer | Argument | SizeSource | DivisorSource | MapSource


@dataclass(frozen=True, slots=True)
class Parameter:
    """One parameter of a part's code, with the `source` from which the host fills it."""

    type: str
    name: str
    format: str  # for `struct.pack`
    source: Source

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def register_type(dtype: torch.dtype) -> str:
    """The C type in which a register holds this dtype: `float` for bfloat16."""
    return C_NAMES[compute_dtype(dtype)]


class Parameters:
    """The parameters of one part, made as its code asks for them.

    Names follow the order of first use, so that parts with the same work get the same text.
    """

    def __init__(self, written: tuple[Buffer, ...], index_type: str) -> None:
        self._written, self._index_type = written, index_type
        self._known: dict[Source, Parameter] = {}
        self.shared: dict[Source, str] = {}  # the buffers that are no parameters, but arrays of the kernel's own

    def name(self, source: Source) -> str:
        if source in self.shared:
            return self.shared[source]
        if source not in self._known:
            c_type, stem, code = self._describe(source)
            number = sum(known.name.rstrip("0123456789") == stem for known in self._known.values())
            self._known[source] = Parameter(c_type, f"{stem}{number}", code, source)
        return self._known[source].name

    def in_order(self) -> tuple[Parameter, ...]:
        """The parameters as a reader expects them: tensor maps, input pointers, output pointers, and then numbers."""

        def rank(x: Parameter) -> tuple[bool, ...]:
            return not isinstance(x.source, MapSource), x.format != "P", x.name.startswith("out")

        return tuple(sorted(self._known.values(), key=rank))

    def _describe(self, source: Source) -> tuple[str, str, str]:
        """A source's C type, the stem of its name, and its `struct` format."""
        match source:
            case Buffer(dtype=dtype) if source in self._written:
                return f"{C_NAMES[dtype]}*", "out", "P"
            case Buffer(dtype=dtype):
                return f"const {C_NAMES[dtype]}*", "in", "P"
            case Argument(dtype=dtype):
                return register_type(dtype), "scalar", _SCALAR_FORMATS[register_type(dtype)]
            case MapSource():
                return "const __grid_constant__ TensorMap", "map", f"{TENSOR_MAP_BYTES}s"
            case SizeSource():
                return self._index_type, "size", "i" if self._index_type == "int" else "q"
        return "Divisor", "by", "iIi"
