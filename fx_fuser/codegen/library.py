"""A matmul that is left to the library, as a call on views of the buffers."""

from dataclasses import dataclass
from typing import Literal

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape, Symbol
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Access, Buffer, Load


@dataclass(frozen=True, slots=True)
class BufferView:
    """A buffer seen as a strided tensor."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Index


@dataclass(frozen=True, slots=True)
class LibraryLaunch:
    """`torch.<function>(*operands, **scalars, out=out)`."""

    part: Part
    function: Literal["mm", "addmm", "bmm", "baddbmm"]
    operands: tuple[BufferView, ...]
    scalars: tuple[tuple[str, float], ...]
    out: BufferView

    @property
    def parts(self) -> list[Part]:
        return [self.part]

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.part.reads, *self.part.writes]


def library_launch(part: Part) -> LibraryLaunch:
    """The call for a part that stores a `LibraryProduct`. Its axes are a batch if it has one, and then m, n and k."""
    (store,), product, (*batch, m, n, k) = part.stores, part.library, part.axes
    assert product is not None
    left, right, *addend = (load for load in product.operands if isinstance(load, Load))
    operands = (*(_view(x, *batch, m, n) for x in addend), _view(left, *batch, m, k), _view(right, *batch, k, n))
    out = _view(store, *batch, m, n)
    if not addend:
        return LibraryLaunch(part, "bmm" if batch else "mm", operands, (), out)
    scalars = (("beta", product.beta), ("alpha", product.alpha))
    return LibraryLaunch(
        part, "baddbmm" if batch else "addmm", (_without_rows(operands[0]), *operands[1:]), scalars, out
    )


def _view(access: Access, *axes: Symbol) -> BufferView:
    shape, strides = [extent([axis]) for axis in axes], [ix.stride_of(access.index, axis) or 0 for axis in axes]
    for place in reversed(range(len(axes))):  # the library wants a sensible stride even along an axis of one element
        if shape[place] == 1:
            strides[place] = ix.maximum(1, ix.total(size * stride for size, stride in zip(shape, strides, strict=True)))
    return BufferView(access.buffer, tuple(shape), tuple(strides), ix.substitute(access.index, dict.fromkeys(axes, 0)))


def _without_rows(addend: BufferView) -> BufferView:
    """A bias as the vector that it is, since only then does `addmm` add it inside the library's kernel."""
    if any(addend.strides[:-1]):
        return addend
    return BufferView(addend.buffer, addend.shape[-1:], addend.strides[-1:], addend.offset)
