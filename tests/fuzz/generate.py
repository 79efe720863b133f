"""Drawing programs. Each line is tried in eager as it is drawn, for every call's sizes, and dropped if it fails."""

import math
import random

import torch

from tests.fuzz import matmuls
from tests.fuzz.moves import MOVES, Value
from tests.fuzz.program import Input, Program, names_in, namespace

_SHORT = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 20, 24, 31, 32, 33)
# Around the widths at which the schedulers change their minds.
_WIDE = (40, 48, 63, 64, 65, 72, 96, 100, 127, 128, 129, 197, 255, 256, 257, 264, 384, 512, 520, 768, 1001, 1024)
_HUGE = (1025, 2047, 2048, 2056, 4096, 4099, 8192, 12289, 12800, 24584, 40001)
_FLOATS = (torch.float32,) * 5 + (torch.bfloat16, torch.bfloat16, torch.float16, torch.float64, torch.float64)
_OTHERS = (torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_MAX_GROWTH = 4  # of a value, over the first input


def generate(seed, calls=1, rows=None):
    """With `rows`, which is "few" or "many", a program starts from so many rows and is mostly matmuls."""
    return Draft(random.Random(seed), calls, rows).finish()


class Draft:
    def __init__(self, rng, calls, rows):
        self.rng, self.rows = rng, rows
        self.scopes = [namespace("cpu") for _ in range(calls)]
        self.inputs, self.lines, self.values = [], [], []
        self.differentiates = rng.random() < 0.15
        self.special = rng.random() < 0.05
        self.dtype = rng.choice(matmuls.DTYPES[: 3 if rows == "many" else None]) if rows else self.any_dtype()
        shapes = self._matmul_rows(calls) if rows else self._first_shapes(calls)
        self.limit = max(20_000 if rows else 2000, _MAX_GROWTH * max(map(math.prod, shapes)))
        self.values.append(self.input(shapes, self.dtype))

    def any_dtype(self):
        return self.rng.choice(_FLOATS if self.differentiates or self.rng.random() < 0.75 else _OTHERS)

    def _first_shapes(self, calls):
        rng = self.rng
        budget = rng.choices((600, 6000, 50_000), (12, 7, 1))[0]
        sizes = _SHORT * 2 + _WIDE + (_HUGE * 4 if budget > 6000 else _HUGE) + ((0, 0) if budget == 600 else ())
        while True:
            shape = [rng.choice(sizes) for _ in range(rng.choices(range(5), (1, 6, 30, 22, 10))[0])]
            varying = [axis for axis in range(len(shape)) if rng.random() < 0.6]
            others = [[rng.choice(sizes) if a in varying else n for a, n in enumerate(shape)] for _ in range(calls - 1)]
            counts = [math.prod(max(1, n) for n in each) for each in (shape, *others)]
            if (budget == 600 or budget // 8 < max(counts)) and max(counts) <= budget:
                return tuple(map(tuple, (shape, *others)))

    def _matmul_rows(self, calls):
        rng = self.rng
        form = rng.choices(((), ("rows",), ("rows", 1), (1, "rows"), (2, "rows"), (5, "rows")), (2, 10, 1, 1, 2, 1))[0]
        counts, choices = (
            (matmuls.ROWS, matmuls.DEPTHS) if self.rows == "few" else (matmuls.MANY_ROWS, matmuls.DEPTHS[:-4])
        )
        depths = [rng.choice(choices) for _ in range(calls if rng.random() < 0.3 else 1)] * calls
        return tuple((*(rng.choice(counts) if n == "rows" else n for n in form), k) for k in depths[:calls])

    def input(self, shapes, dtype=None, constant=False, **given_traits):
        """A new input, in a random layout. A `constant` one has no gradient."""
        rng, rank = self.rng, len(shapes[0])
        dtype = dtype or (self.dtype if rng.random() < 0.8 else self.any_dtype())
        odds = {
            "order": (0.2, tuple(rng.sample(range(rank), rank))),
            "step": (0.05, rng.choice((2, 3))),
            "padding": (0.1, rng.choice((1, 3, 8))),
            "offset": (0.12, rng.choice((1, 2, 3, 4, 8, 16))),
            "expanded": (0.06 * bool(rank), (rng.randrange(rank or 1),)),
            "data": (dtype.is_floating_point * (0.6 if self.special else 0.15), "special" if self.special else "real"),
            "grad": (0.8 * (self.differentiates and dtype.is_floating_point and not constant), True),
        }
        traits = {trait: value for trait, (chance, value) in odds.items() if rng.random() < chance}
        given = Input(f"x{len(self.inputs)}", tuple(shapes), dtype, **(traits | given_traits))
        self.inputs.append(given)
        for call, scope in enumerate(self.scopes):
            scope[given.name] = given.make(call)
        return Value(given.name, self._tensors(given.name), writable=not given.expanded)

    def pick(self, suits=lambda value: True):
        """A value, more likely a recent one. Raises an IndexError if none suits."""
        suitable = [value for value in self.values if suits(value)]
        return suitable[-1] if self.rng.random() < 0.55 else self.rng.choice(suitable)

    def let(self, expression, rounds=False, writable=True):
        """`rounds` marks a result that may differ in its last bits, which comparisons must then keep clear of."""
        name = self.aside(expression)
        tensors = self._tensors(name)
        if max(x.numel() for x in tensors) > self.limit or tensors[0].dim() > 5:
            raise ValueError("too large")
        sources = [value for value in self.values if value.name in names_in(expression)]
        rounds = rounds or any(source.rounded for source in sources)
        is_view = any(x._is_view() for x in tensors) or any(source.tensors[0] is tensors[0] for source in sources)
        writable = writable and not (is_view and any(not source.writable for source in sources))
        self.values.append(Value(name, tensors, rounds, writable))
        return self.values[-1]

    def aside(self, expression):
        """The name of a value of any size, such as a decoded weight, which no later move picks."""
        name = f"v{len(self.lines)}"
        self.do(f"{name} = {expression}")
        return name

    def do(self, line):
        for scope in self.scopes:
            exec(line, scope)
        self.lines.append(line)

    def _tensors(self, name):
        return tuple(scope[name] for scope in self.scopes)

    def finish(self):
        rng = self.rng
        moves, weights = zip(
            *MOVES, *((move, n * (20 if self.rows else 0.2)) for move, n in matmuls.MOVES), strict=True
        )
        weights = [weight * rng.choice((0.1, 1, 1, 4)) for weight in weights]  # so that programs differ in kind
        length = rng.choice((2, 3, 4, 5, 6, 8, 12)) + bool(self.rows)
        while len(self.lines) < length:
            sizes = len(self.inputs), len(self.lines), len(self.values)
            try:
                rng.choices(moves, weights)[0](self, rng)
            except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
                del self.inputs[sizes[0] :], self.lines[sizes[1] :], self.values[sizes[2] :]
        mentions = names_in(" ".join(self.lines))
        outputs = [value for value in self.values if mentions.count(value.name) == 1 and value.name[0] == "v"]
        outputs += [value for value in self.values[1:] if value not in outputs and rng.random() < 0.15]
        differentiable = [value for value in outputs if all(x.requires_grad for x in value.tensors)]
        cotangents = [(y.name, self.input(y.shapes, y.dtype, constant=True).name) for y in differentiable]
        return Program(tuple(self.inputs), tuple(self.lines), tuple(y.name for y in outputs), tuple(cotangents))
