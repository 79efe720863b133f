"""The moves that add a matmul, with what a model puts before and after it."""

import math

import torch

from tests.fuzz import moves

ROWS = (1, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 12, 16, 16, 17, 24)
MANY_ROWS = (17, 24, 32, 49, 64, 72, 130)
DEPTHS = (1, 2, 5, 8, 16, 24, 32, 33, 48, 64, 64, 72, 96, 100, 128, 128, 192, 203, 256, 256, 384, 520, 1024, 2560)
DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
_WIDTHS = (1, 2, 3, 8, 12, 16, 17, 24, 32, 37, 40, 48, 64, 72, 96, 128, 130, 200, 256)
_MAX_WEIGHTS = 70_000  # in one matrix, which sets the time to emulate


def _rows(draft, rng):
    """The left operand, sometimes just normalized."""
    if rng.random() < 0.2:
        rng.choice((moves.norm, moves.norm, moves.reduce_and_use, moves.softmax))(draft, rng)
    x = draft.pick(lambda value: value.rank > 0)
    return x if x.dtype in DTYPES else draft.let(f"{x}.to({rng.choice(DTYPES)})")


def _width(rng, x, multiple=1):
    depth = max(shape[-1] for shape in x.shapes)
    return rng.choice([n for n in _WIDTHS if n * depth <= _MAX_WEIGHTS and n % multiple == 0])


def _divisor(rng, sizes, choices):
    return rng.choice([n for n in choices if all(size % n == 0 for size in sizes)])


def _along(shapes, axis, change):
    return [tuple(change(n) if a == len(shape) + axis else n for a, n in enumerate(shape)) for shape in shapes]


def _plain(draft, rng, shapes, dtype):
    return draft.input(shapes, dtype)


def _sliced(draft, rng, shapes, dtype):
    axis, more = rng.choice((-1, -2)), rng.choice((1, 3, 8, 16))
    size, span = rng.choice(
        ((lambda n: n + more, f"{more}:"), (lambda n: n + more, f":-{more}"), (lambda n: 2 * n, "::2"))
    )
    return f"{draft.input(_along(shapes, axis, size), dtype)}[..., {span}{', :' * (axis == -2)}]"


def _codes(draft, shapes, dtype):
    return draft.input(shapes, dtype, data="any")


def _bytes(draft, rng, shapes, dtype):
    codes = _codes(draft, shapes, rng.choice((torch.int8, torch.int8, torch.uint8)))
    forms = ("{}", "{}", "({} - 8)", "({}.int() - 128)", "({} >> 4)", "({} & 7)", "({} >> 1)", "(({} >> 2 & 3) - 1)")
    return f"{rng.choice(forms).format(codes)}.to({dtype})"


def _packed(draft, rng, shapes, dtype):
    """Several codes to a byte or a word, as neighbours or a part of the matrix apart."""
    axis, bits = rng.choice((-1, -1, -2)), rng.choice((4, 4, 4, 2, 8))
    holder = torch.int32 if bits == 8 else rng.choice((torch.uint8, torch.uint8, torch.int8, torch.int32))
    count, mask = 8 * holder.itemsize // bits, (1 << bits) - 1
    if any(shape[axis] % count for shape in shapes):
        raise ValueError("the codes would not fill their words")
    words = _codes(draft, _along(shapes, axis, lambda n: n // count), holder)
    fields = [f"{words} >> {bits * place} & {mask}" for place in range(count)][:: rng.choice((1, -1))]
    shifts = f"torch.arange(0, {bits * count}, {bits}, device=device, dtype={holder}){'[:, None]' * (axis == -2)}"
    forms = (
        f"torch.stack([{', '.join(fields)}], {axis}).flatten({axis - 1}, {axis})",
        f"({words}.unsqueeze({axis}) >> {shifts} & {mask}).flatten({axis - 1}, {axis})",
        f"torch.cat([{', '.join(fields)}], {axis})",
    )
    centred = ("{}.to({})", "({}.to(torch.int8) - 8).to({})", "({}.to({}) - 8)", "(({}.int() ^ 8) - 8).to({})")
    return rng.choice(centred).format(draft.aside(rng.choices(forms, (2, 2, 1))[0]), dtype)


def _fp8(draft, rng, shapes, dtype):
    return f"{draft.input(shapes, rng.choice((torch.float8_e4m3fn, torch.float8_e5m2)), constant=True)}.to({dtype})"


def _looked_up(draft, rng, shapes, dtype):
    size = rng.choice((16, 256))
    table, codes = draft.input([(size,)] * len(shapes), dtype), _codes(draft, shapes, torch.uint8)
    return f"{table}[({codes} & {size - 1}).{rng.choice(('long', 'int'))}()]"


def _gathered(draft, rng, shapes, dtype):
    """The chosen experts of a batch, or some lines of one matrix."""
    count = rng.choice((2, 5))
    stored = rng.choice((dtype, dtype, torch.int8))
    source = draft.input([(count, *shape[1:]) for shape in shapes], stored)
    return f"{source}[{draft.input([shape[:1] for shape in shapes], torch.int64)} % {count}].to({dtype})"


def _joined(draft, rng, shapes, dtype):
    axis, parts = rng.choice((-1, -2)), rng.choice((2, 3))
    sizes = lambda n: n // parts, lambda n: n - n // parts
    return f"torch.cat([{', '.join(str(draft.input(_along(shapes, axis, size), dtype)) for size in sizes)}], {axis})"


def _scaled(draft, rng, weight, shapes, dtype):
    """The weight with a scale, and perhaps a zero point, for each group or block of it."""
    tall, wide = (_divisor(rng, [shape[axis] for shape in shapes], (1, 1, 1, 2, 8, 16, 32, 64)) for axis in (-2, -1))
    groups = [(*shape[:-2], shape[-2] // tall, 1, shape[-1] // wide, 1) for shape in shapes]
    if rng.random() < 0.3:
        groups = _along(groups, rng.choice((-2, -4)), lambda n: 1)
    inner = rng.choice((dtype, dtype, dtype, torch.float32))
    blocks = f"{weight}.unflatten(-1, (-1, {wide})).unflatten(-3, (-1, {tall})).to({inner})"
    scale, zero = (draft.input(groups, inner) for _ in range(2))
    formula = rng.choice((f"{blocks} * {scale}", f"{blocks} * {scale} + {zero}", f"({blocks} - {zero}) * {scale}"))
    return draft.aside(f"({formula}).flatten(-2).flatten(-3, -2).to({dtype})")


_WEIGHTS = {_plain: 10, _sliced: 2, _bytes: 3, _packed: 5, _fp8: 1, _looked_up: 1, _gathered: 2, _joined: 1}


def _weight(draft, rng, x, width, batched=False):
    """The right operand for `x`, stored along either axis and decoded in any way."""
    along_k = rng.random() < 0.65
    sides = [(width, shape[-1]) if along_k else (shape[-1], width) for shape in x.shapes]
    shapes = [(*shape[:-2], *own) if batched else own for shape, own in zip(x.shapes, sides, strict=True)]
    if max(map(math.prod, shapes)) > 2 * _MAX_WEIGHTS:
        raise ValueError("too large")
    (kind,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
    weight = draft.aside(kind(draft, rng, shapes, x.dtype))
    if rng.random() < (0.5 if kind in (_bytes, _packed, _fp8) else 0.05):
        weight = _scaled(draft, rng, weight, shapes, x.dtype)
    return f"{weight}.mT" if along_k else weight


def _product(draft, rng, x, width):
    batched = x.rank > 2 and rng.random() < 0.6
    weight = _weight(draft, rng, x, width, batched)
    if rng.random() < 0.55 or x.rank > 3:
        turned = f"{weight}.mT @ {x}" if x.rank == 1 else f"({weight}.mT @ {x}.mT).mT"
        return draft.let(turned if rng.random() < 0.2 else f"{x} @ {weight}")
    whole = [(*shape[:-1], width) for shape in x.shapes]
    bias = draft.input(rng.choice((whole, [(width,)] * len(whole), _along(whole, -1, lambda n: 1))), x.dtype)
    factors = rng.choice(("", "", ", beta=2", ", alpha=-2", ", beta=0.5, alpha=3", ", beta=0"))
    if x.rank == 1:
        return draft.let(f"torch.addmv({bias}, {weight}.mT, {x}{factors})")
    if batched or x.rank == 2:
        return draft.let(f"torch.{'baddbmm' if batched else 'addmm'}({bias}, {x}, {weight}{factors})")
    return draft.let(f"F.linear({x}, {weight}.mT, {bias})")


def matmul(draft, rng):
    x = _rows(draft, rng)
    _product(draft, rng, x, _width(rng, x))


def matmul_of_values(draft, rng):
    """Both operands are made in the program, as in attention, and may be one tensor."""
    x = _rows(draft, rng)
    y = draft.pick(lambda value: value.rank > 0 and value.dtype == x.dtype)
    draft.let(rng.choice((f"{x} @ {y}", f"{x} @ {y}.mT", f"{x} @ {y}.mT", f"{x}.mT @ {y}")))


def residual(draft, rng):
    x = _rows(draft, rng)
    hidden = draft.let(f"{_product(draft, rng, x, _width(rng, x))}.clamp(-2, 2)") if rng.random() < 0.6 else x
    y = _product(draft, rng, hidden, x.shapes[0][-1])
    if x.writable and not draft.differentiates and rng.random() < 0.4:
        draft.do(f"{x}.{rng.choice(('add_', 'copy_'))}({y})")
    else:
        draft.let(f"{x} + {y}")


def gate(draft, rng):
    """Of two matmuls, or of the halves or the even and odd columns of one."""
    x = _rows(draft, rng)
    width = _width(rng, x, 2)
    y = _product(draft, rng, x, width)
    if rng.random() < 0.5:
        a, b = y, _product(draft, rng, x, width)
    else:
        a, b = rng.choice(((f"{y}.chunk(2, -1)[0]", f"{y}.chunk(2, -1)[1]"), (f"{y}[..., ::2]", f"{y}[..., 1::2]")))
    is_smooth = rng.random() < 0.3
    draft.let(f"F.silu({a}) * {b}" if is_smooth else f"{a}.relu() * {b}", rounds=is_smooth)


def projections(draft, rng):
    """Several matmuls of one input, or pieces of one matmul, in heads that are rotated and written to a cache."""
    x, head = _rows(draft, rng), rng.choice((2, 8, 16, 32))
    count = rng.choice((1, 2, 3))
    if rng.random() < 0.4:
        whole = _product(draft, rng, x, count * _width(rng, x, head))
        results = [f"{whole}.chunk({count}, -1)[{place}]" for place in range(count)]
    else:
        results = [_product(draft, rng, x, _width(rng, x, head)) for _ in range(count)]
    for result in results:
        y = draft.let(f"{result}.unflatten(-1, (-1, {head}))")
        if rng.random() < 0.5:
            cos, sin = (draft.input([(head,)] * len(y.shapes), y.dtype) for _ in range(2))
            y = draft.let(f"{y} * {cos} + torch.cat([-{y}[..., {head // 2}:], {y}[..., :{head // 2}]], -1) * {sin}")
        if not draft.differentiates and rng.random() < 0.6:
            _write_to_cache(draft, rng, y)


def _write_to_cache(draft, rng, y):
    cache = draft.input([(*shape[:-1], 3, shape[-1]) for shape in y.shapes], y.dtype)
    if not cache.writable:
        raise ValueError("its elements overlap")
    slot = f"{draft.input([(1,)] * len(y.shapes), torch.int64)} % 3"
    forms = (
        f"{cache}.index_copy_(-2, {slot}, {y}.unsqueeze(-2))",
        f"{cache}.index_add_(-2, {slot}, {y}.unsqueeze(-2))",
        f"{cache}.select(-2, 1).copy_({y})",
    )
    draft.do(rng.choice(forms))


MOVES = ((matmul, 4), (matmul_of_values, 1), (residual, 1), (gate, 2), (projections, 2))
