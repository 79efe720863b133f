"""The ways in which a program grows. Each move adds a line or a few to a draft, or raises if it does not fit."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    tensors: tuple  # one for each call
    rounded: bool = False
    writable: bool = True  # no two of its elements, or of its base's, share memory

    @property
    def shapes(self):
        return tuple(tuple(x.shape) for x in self.tensors)

    @property
    def rank(self):
        return self.tensors[0].dim()

    @property
    def dtype(self):
        return self.tensors[0].dtype

    def shares_memory(self, other):
        return any(a.untyped_storage() is b.untyped_storage() for a, b in zip(self.tensors, other.tensors, strict=True))

    def __str__(self):
        return self.name


def _floating(draft):
    x = draft.pick()
    return x if x.dtype.is_floating_point else draft.let(f"{x}.float()")


def _exact(draft):
    return draft.pick(lambda value: not value.rounded)


def _axes(rng, x):
    return sorted(rng.sample(range(x.rank), min(x.rank, rng.choice((1, 1, 1, 2, 2, 3, 5)))))


def _resized(x, axis, size):
    return [(*shape[:axis], size, *shape[axis + 1 :]) for shape in x.shapes]


def _partner(draft, rng, x, dtype=None):
    """A value that broadcasts to the shape of `x`: an old one, or a new input."""

    def fits(y):
        pairs = [pair for a, b in zip(x.shapes, y.shapes, strict=True) for pair in zip(a[::-1], b[::-1], strict=False)]
        return y.rank <= x.rank and all(n in (1, m) for m, n in pairs) and dtype in (None, y.dtype)

    others = [y for y in draft.values if y is not x and fits(y)]
    if others and rng.random() < 0.55:
        return rng.choice(others)
    ones, first = (_axes(rng, x), rng.choice((0, 0, 1))) if rng.random() < 0.45 else ((), 0)
    return draft.input([tuple(1 if a in ones else n for a, n in enumerate(shape))[first:] for shape in x.shapes], dtype)


def _span(rng, x, axis):
    n, size = f"{x}.shape[{axis}]", x.shapes[0][axis]
    start, stop = sorted(rng.choice((rng.randint(0, size), rng.randint(0, size) // 8 * 8)) for _ in range(2))
    spans = ("1:", ":-1", "::2", "1::2", "2::3", "-3:", ":4", f":{n} // 2", f"{n} // 2:", f"{start}:{stop + 1}")
    return ":, " * axis + rng.choice(spans)


def _view(draft, rng, x):
    a, b = rng.randrange(x.rank), rng.randrange(x.rank)
    factor = rng.choice([f for f in (1, 2, 3, 4, 8, 16) if all(shape[a] % f == 0 for shape in x.shapes)][-3:])
    views = (
        *(f"{x}[{_span(rng, x, a)}]",) * 4,
        f"{x}.transpose({a}, {b})",
        f"{x}.permute({rng.sample(range(x.rank), x.rank)})",
        f"{x}.select({a}, {rng.choice((0, 1, -1))})",
        f"{x}.unflatten({a}, (-1, {factor}))",
        f"{x}.unflatten({a}, ({factor}, -1))",
        f"{x}.flatten({min(a, b)}, {max(a, b)})",
        f"{x}.reshape({x}.shape[{a}], -1)",
        f"{x}.reshape(-1, {x}.shape[{a}])",
        f"{x}.unsqueeze({a})",
        f"{x}.chunk({rng.choice((2, 3))}, {a})[{rng.choice((0, -1))}]",
        f"{x}.diagonal({rng.choice((0, 0, 1, -2))}, {a}, {b})",
    )
    return draft.let(rng.choice(views))


def view(draft, rng):
    _view(draft, rng, draft.pick())


def overlapping_view(draft, rng):
    x = draft.pick()
    axis = rng.randint(0, x.rank)
    sizes = [-1] * axis + [rng.choice((2, 3, 4, 8, 20))] + [-1] * (x.rank - axis)
    windows = f"{x}.unfold({axis}, {rng.choice((2, 3, 4))}, {rng.choice((1, 2, 3))})"
    draft.let(windows if rng.random() < 0.25 else f"{x}.unsqueeze({axis}).expand({sizes})", writable=False)


def rearrange(draft, rng):
    x = draft.pick()
    axis = rng.randrange(x.rank)
    forms = (
        f"{x}.flip({_axes(rng, x)})",
        f"{x}.roll({rng.choice((1, -1, 3, 8))}, {axis})",
        f"{x}.repeat({[rng.choice((1, 1, 2, 3)) for _ in range(x.rank)]})",
        f"{x}.repeat_interleave({rng.choice((2, 3))}, {axis})",
        f"{x}.{rng.choice(('tril', 'triu'))}({rng.choice((0, 1, -1))})",
        f"{x}.contiguous()",
        f"{x}.clone()",
    )
    draft.let(rng.choice(forms))


def unary(draft, rng):
    x = draft.pick()
    forms = ("-{0}", "{0} + 1", "{0} * 2", "3 - {0}", "{0}.abs()", "{0}.relu()", "{0} * {0}", "{0}.clamp(1, 3)")
    exact = ("{0} > 0", "{0} == 1", "{0}.sign()", "~{0}", "{0}.long() % 3", "{0}.int() // 2")
    form = rng.choice(forms if x.rounded else forms + exact[: 4 if x.dtype.is_floating_point else 6])
    draft.let(form.format(x))


def function(draft, rng):
    forms = ("{0}.tanh()", "{0}.sigmoid()", "{0}.clamp(max=4).exp()", "({0}.abs() + 1).rsqrt()", "{0} / 3")
    draft.let(rng.choice((*forms, "F.silu({0})", "F.gelu({0})")).format(_floating(draft)), rounds=True)


def cast(draft, rng):
    x, dtype = draft.pick(), draft.any_dtype()
    if x.dtype.is_floating_point and not dtype.is_floating_point:
        x = draft.let(f"{_exact(draft)}.nan_to_num().clamp(0, 100)")  # out of range, a cast is undefined
    draft.let(f"{x}.to({dtype})")


def binary(draft, rng):
    x = draft.pick()
    y = _partner(draft, rng, x)
    forms = ("{0} + {1}", "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * {1}", "torch.maximum({0}, {1})")
    exact = ("{0} < {1}", "{0} ^ {1}", "torch.where({0} > 0, {1}, {0})", "{0}.masked_fill({1} > 0, 2)")
    draft.let(rng.choice(forms if x.rounded or y.rounded else forms + exact).format(*rng.sample((x, y), 2)))


def create(draft, rng):
    x = draft.pick()
    axis = rng.randrange(x.rank)
    place = f"torch.arange({x}.shape[{axis}], device=device)[(...,) + (None,) * {x.rank - 1 - axis}]"
    forms = (f"{x} + {place} % 5", f"torch.where({place} < 5, {x}, 1)", f"torch.ones_like({x})", f"{x} * {x}.shape[0]")
    draft.let(rng.choice(forms))


def cat(draft, rng):
    x = draft.pick()
    axis = rng.randrange(x.rank)
    alike = [y for y in draft.values if y.rank == x.rank and _resized(y, axis, 0) == _resized(x, axis, 0)]
    pieces = [x]
    for _ in range(rng.choice((1, 1, 1, 2, 3, 9))):
        size = rng.choice((0, 1, 2, 3, 8, 16))
        pieces.append(rng.choice(alike) if rng.random() < 0.6 else draft.input(_resized(x, axis, size)))
    rng.shuffle(pieces)
    draft.let(f"torch.{rng.choice(('cat', 'cat', 'stack'))}([{', '.join(map(str, pieces))}], {axis})")


def rotate_halves(draft, rng):
    x = draft.pick()
    axis = rng.choice((-1, -1, rng.randrange(x.rank)))
    turned = draft.let(f"torch.cat([-{x}.chunk(2, {axis})[1], {x}.chunk(2, {axis})[0]], {axis})")
    draft.let(f"{x} + {turned} * {_partner(draft, rng, x)}")


def pad(draft, rng):
    x = draft.pick()
    amounts = [rng.choice((0, 0, 1, 2, 3, 8, -1)) for _ in range(2 * rng.randint(1, min(3, x.rank)))]
    mode = rng.choice(("reflect", "replicate"))
    mirrored = x.dtype.is_floating_point and rng.random() < 0.2
    draft.let(f"F.pad({x}, (2, 1), {mode!r})" if mirrored else f"F.pad({x}, {amounts}, value={rng.choice((0, 1))})")


def slice_scatter(draft, rng):
    x = draft.pick()
    axis = rng.randrange(x.rank)
    start, stop, step = rng.choice((0, 1, 2, 8)), rng.choice((None, -1, 3, 16)), rng.choice((1, 1, 2, 3))
    piece = draft.let(f"{x}[{':, ' * axis}{start}:{stop}:{step}]")
    new = f"({_partner(draft, rng, piece, x.dtype)} * {piece})"
    draft.let(f"torch.slice_scatter({x}, {new}, {axis}, {start}, {stop}, {step})")


def _reduce(draft, rng, x, axes, keep):
    over, along = f"{axes}, keepdim={keep}", f"{axes[0]}, keepdim={keep}"
    choice = rng.random()
    if choice < 0.55 or (x.rounded and choice >= 0.8):
        return draft.let(f"{x}.{rng.choice(('sum', 'sum', 'sum', 'amax', 'amin'))}({over})")
    if choice < 0.8:
        forms = (f"{x}.mean({over})", f"{x}.var({over})", f"{x}.std({over}, correction=0)")
        return draft.let(rng.choice((*forms, f"torch.linalg.vector_norm({x}, 2, {over})")), rounds=True)
    forms = (
        f"{x}.{rng.choice(('argmax', 'argmin'))}({rng.choice((along, along, ''))})",
        f"{x}.{rng.choice(('max', 'min'))}({along})[{rng.choice((0, 1))}]",
        f"({x} > 3).any({over})",
        f"({x} != 2).all({over})",
        f"torch.where({x} > 0, 1, -1).to({x.dtype}).prod({along})",
    )
    return draft.let(rng.choice(forms))


def reduce(draft, rng):
    x = draft.pick()
    _reduce(draft, rng, x, _axes(rng, x), rng.random() < 0.5)


def reduce_and_use(draft, rng):
    x = draft.pick()
    axes = rng.choice((_axes(rng, x), [x.rank - 1]))
    for _ in range(rng.choice((1, 1, 2, 3))):
        x = draft.let(f"{x} {rng.choice('-+*')} {_reduce(draft, rng, x, axes, True)}")


def rows_and_columns(draft, rng):
    x = draft.pick(lambda value: value.rank > 1)
    axes = rng.choice((_axes(rng, x), [x.rank - 1]))
    rows = _reduce(draft, rng, x, axes, True)
    y = draft.let(f"{x} - {rows}") if rng.random() < 0.5 else x
    _reduce(draft, rng, rng.choice((x, y)), [axis for axis in range(x.rank) if axis not in axes], False)


def rows_and_groups(draft, rng):
    x = draft.pick()
    y = draft.let(f"{x} - {_reduce(draft, rng, x, [x.rank - 1], True)}")
    groups = draft.let(f"{y}.unflatten(-1, (-1, {rng.choice((2, 8, 17, 20, 24, 32, 64, 128))}))")
    if rng.random() < 0.2:
        _reduce(draft, rng, draft.let(f"{groups}[..., 0, :]"), [x.rank - 1], True)
    first, axes = (groups, [x.rank]) if rng.random() < 0.6 else (_reduce(draft, rng, groups, [x.rank], True), [-1, -2])
    draft.let(f"{first} {rng.choice('-+*')} {_reduce(draft, rng, groups, axes, True)}")


def several_reductions(draft, rng):
    """Their axes may nest, cross or leave some unreduced."""
    x = draft.pick(lambda value: value.rank > 1)
    for _ in range(rng.choice((2, 3))):
        result = _reduce(draft, rng, x, rng.choice((_axes(rng, x), [rng.randrange(x.rank)])), True)
        x = draft.let(f"{x} - {result}") if rng.random() < 0.3 else x


def softmax(draft, rng):
    x = _floating(draft)
    if rng.random() < 0.2:
        x = draft.let(f"{x}.masked_fill(torch.arange({x}.shape[-1], device=device) % 3 == 1, -torch.inf)")
        draft.let(f"{x}.softmax(-1)", rounds=True)
    else:
        draft.let(f"{x}.{rng.choice(('softmax', 'log_softmax'))}({rng.choice((-1, *_axes(rng, x)))})", rounds=True)


def norm(draft, rng):
    x = _floating(draft)
    kind, last = rng.choice(("layer", "layer", "rms", "group", "batch")), rng.choice((1, 1, 2))
    shapes = [shape[-last:] if kind in ("layer", "rms") else (shape[1],) for shape in x.shapes]
    weight, bias = (draft.input(shapes, x.dtype) for _ in range(2))
    forms = {
        "layer": f"F.layer_norm({x}, {weight}.shape, {weight}, {bias})",
        "rms": f"{x} * (({x} * {x}).mean(-1, keepdim=True) + 1).rsqrt() * {weight}",
        "group": f"F.group_norm({x}, {rng.choice((1, 2, 4))}, {weight}, {bias})",
        "batch": f"F.batch_norm({x}, None, None, {weight}, {bias}, training=True)",
    }
    draft.let(forms[kind], rounds=True)


def scan(draft, rng):
    x = draft.pick()
    signs = f"torch.where({x} > 0, 1, -1).to({x.dtype}).cumprod"
    y = draft.let(f"{f'{x}.cumsum' if x.rounded or rng.random() < 0.8 else signs}({rng.randrange(x.rank)})")
    if not x.rounded and rng.random() < 0.5:
        draft.let(rng.choice((f"{y} - {x}", f"{x}.flatten()[({y} > 0).cumsum(-1) % {x}.numel()]")))


def sort(draft, rng):
    """Eager's top-k takes any of several equal elements, so only a sort's positions and gradient are compared."""
    x = _exact(draft)
    axis, descending = rng.randrange(x.rank), rng.random() < 0.5
    if rng.random() < 0.3:
        x = draft.let(f"{x} - {x}.amax({axis}, keepdim=True)")
    if rng.random() < 0.5:
        count = min(rng.choice((1, 2, 3, 8, 50)), *(shape[axis] for shape in x.shapes))
        y = draft.let(f"{x}.detach().topk({count}, {axis}, {descending})[0] + 0")  # the sum makes both zeros one
    else:
        y = draft.let(f"{x}.sort(dim={axis}, descending={descending}, stable=True)[{rng.randrange(2)}]")
    if rng.random() < 0.4:
        draft.let(f"{y} - {_reduce(draft, rng, y, [axis], True)}")


def _positions(draft, shapes, x, axis):
    return draft.let(f"{draft.input(shapes, torch.int64)} * 7 % {x}.shape[{axis}]")


def _distinct_positions(draft, x, axis):
    """Writes that do not accumulate have one answer only if no position comes twice."""
    shift, n = draft.input([() for _ in x.shapes], torch.int64), f"{x}.shape[{axis}]"
    return draft.let(f"({shift} - torch.arange(({n} + 1) // 2, device=device)) % {n}")


def gather(draft, rng):
    x = draft.pick()
    axis, count = rng.randrange(x.rank), rng.choice((1, 3, 8, 33))
    if rng.random() < 0.4:
        shapes = rng.choice((x.shapes, _resized(x, axis, count)))
        draft.let(f"{x}.gather({axis}, {_positions(draft, shapes, x, axis)})")
        return
    index = _positions(draft, [rng.choice(((count,), (count,), (2, count)))] * len(x.shapes), x, axis)
    skipped = ":, " * axis
    forms = (f"{x}.index_select({axis}, {index})", f"{x}[{skipped}{index}]", f"{x}[{skipped}-1 - {index}]")
    draft.let(rng.choice((*forms, f"F.embedding({index}, {x})" if x.rank == 2 else f"{x}[{index}, ..., {index} * 0]")))


def _scatter(draft, rng, x, suffix):
    axis, count = rng.randrange(x.rank), rng.choice((1, 3, 8, 33))
    kind = rng.choice(("scatter_add", "scatter_reduce", "scatter", "index_add", "index_copy", "index_put"))
    if kind.startswith("scatter"):
        index = _positions(draft, rng.choice((x.shapes, _resized(x, axis, count), _resized(x, axis, 1))), x, axis)
        source = draft.input(index.shapes, x.dtype)
        updates = {"scatter": "1", "scatter_add": f"{source}", "scatter_reduce": f"{source}, 'amax'"}
        return f"{x}.{kind}{suffix}({axis}, {index}, {updates[kind]})"
    axis = 0 if kind == "index_put" else axis
    adds = kind == "index_add" or (kind == "index_put" and rng.random() < 0.5)
    index = _positions(draft, [(count,)] * len(x.shapes), x, axis) if adds else _distinct_positions(draft, x, axis)
    shapes = [(*shape[:axis], *size, *shape[axis + 1 :]) for shape, size in zip(x.shapes, index.shapes, strict=True)]
    source = rng.choice((draft.input(shapes, x.dtype), f"{x}.flip({axis}).index_select({axis}, {index})"))
    if kind == "index_put":
        return f"{x}.index_put{suffix}(({index},), {source}, {adds})"
    return f"{x}.{kind}{suffix}({axis}, {index}, {source})"


def scatter(draft, rng):
    x = _exact(draft)
    draft.let(_scatter(draft, rng, draft.let(f"torch.zeros_like({x})") if rng.random() < 0.3 else x, ""))


def _target(draft, rng):
    """A tensor to write to: more often an input than not, and often through views."""
    if draft.differentiates:
        raise ValueError("autograd needs the old values")
    x = draft.pick(lambda value: value.writable and (value.name[0] == "x" or rng.random() < 0.3))
    if rng.random() < 0.25:
        x = draft.input(draft.pick().shapes)
        draft.values.append(x)
    for _ in range(rng.choice((0, 0, 1, 1, 2)) if x.rank else 0):
        x = _view(draft, rng, x)
    if not x.writable:
        raise ValueError("its elements overlap")
    return x


def mutate(draft, rng):
    x = _target(draft, rng)
    if rng.random() < 0.2:
        draft.do(_scatter(draft, rng, x, "_"))
        return
    y = _partner(draft, rng, x, x.dtype)
    own = (f"{x}.flip(-1)", f"{x}.roll(1, 0)", f"{x}.amax(-1, keepdim=True)", f"{x}.sum(0)", f"{x}.mT.clone()")
    source = rng.choice(own) if rng.random() < 0.25 else f"{y}.clone()" if y.shares_memory(x) else y
    forms = (f"{x}.add_({source})", f"{x}.mul_({source})", f"{x}.copy_({source})", f"{x}.copy_({source})")
    draft.do(rng.choice((*forms, f"{x}.add_(1)", f"{x}.fill_(1)")))


def write_pieces(draft, rng):
    """Several writes to parts of one tensor, between which kernels and calls to ATen read it."""
    x = _target(draft, rng)
    axis, count = rng.randrange(x.rank), rng.choice((2, 3, 4, 20))
    skipped = ":, " * axis
    for step in range(count):
        if count > 4:
            new, old = (f"{x}[{skipped}{n} % {x}.shape[{axis}]]" for n in (step + 1, step * rng.randrange(2)))
            draft.do(f"{new}.copy_({rng.choice((f'3 - {old}', f'{old}.clone()', f'{x}.amax({axis})'))})")
            continue
        piece = _view(draft, rng, x)
        piece = _view(draft, rng, piece) if piece.rank and rng.random() < 0.5 else piece
        if not piece.shares_memory(x):
            raise ValueError("a reshape copied it")
        is_indexed = piece.rank and not x.rounded and rng.random() < 0.6
        draft.do(_scatter(draft, rng, piece, "_") if is_indexed else f"{piece}.copy_(1 - {piece})")
        if not x.rounded and rng.random() < 0.6:
            draft.let(rng.choice((f"{x}.amax({axis})", f"{x}.kthvalue(1, {axis})[0]", f"{piece} + 1")))


def custom_write(draft, rng):
    x = _target(draft, rng)
    if x.dtype == torch.bool:
        raise ValueError("it has no negative")
    if rng.random() < 0.4:
        draft.let(f"negate({x})")
        return
    y = _partner(draft, rng, x, x.dtype)
    draft.do(f"add_into({x}, {f'{y}.clone()' if y.shares_memory(x) else y})")


def library_call(draft, rng):
    """An op that stays on ATen, and so ends a segment."""
    x = _exact(draft)
    draft.let(f"{x}.kthvalue(1, {rng.randrange(x.rank)}, keepdim=True)[0]")


MOVES = (
    (view, 14),
    (overlapping_view, 3),
    (rearrange, 5),
    (unary, 6),
    (function, 2),
    (cast, 3),
    (binary, 14),
    (create, 2),
    (cat, 5),
    (rotate_halves, 1),
    (pad, 4),
    (slice_scatter, 2),
    (reduce, 10),
    (reduce_and_use, 5),
    (rows_and_columns, 3),
    (rows_and_groups, 3),
    (several_reductions, 3),
    (softmax, 3),
    (norm, 3),
    (scan, 3),
    (sort, 4),
    (gather, 4),
    (scatter, 3),
    (mutate, 9),
    (write_pieces, 2),
    (custom_write, 0.5),
    (library_call, 2),
)
