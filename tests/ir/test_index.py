"""The index algebra against brute force: random formulas are computed on it, and on integers at every point."""

import itertools
import operator
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fx_fuser.ir import index as ix
from fx_fuser.ir.layout import flatten, unflatten

N, M, Z = ix.size_symbol("n", 1), ix.size_symbol("m", 2), ix.size_symbol("z")
n, m, z = N.expr, M.expr, Z.expr
AXES = (
    ix.axis_symbol("i", n),
    ix.axis_symbol("j", 4),
    ix.axis_symbol("k", 2 * m),
    ix.axis_symbol("h", z),
    ix.axis_symbol("p", n * m),
)
i, j, k, h, p = (axis.expr for axis in AXES)


def grid(axes):
    """Each symbol's value at every point, for a spread of sizes."""
    points = []
    for sizes in ((1, 2, 0), (1, 3, 1), (2, 2, 3), (3, 7, 1), (4, 3, 0), (5, 2, 2), (9, 4, 1)):
        known = dict(zip((N, M, Z), sizes, strict=True))
        points += [(*sizes, *at) for at in itertools.product(*(range(ix.evaluate(a.stop, known)) for a in axes))]
    columns = np.array(points, dtype=np.int64).T
    return dict(zip((N, M, Z, *axes), columns, strict=True))


# The first leaves out the axis that can be empty, so that it has points where z is 0.
GRIDS = (grid([axis for axis in AXES if axis.expr != h]), grid(AXES))
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "ceil_div": (ix.ceil_div, lambda a, b: -(-a // b)),
    "total": (lambda a, b: ix.total((a, b)), operator.add),
    "min": (ix.minimum, np.minimum),
    "max": (ix.maximum, np.maximum),
}
CONSTANTS = (-7, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 8, 12)
DIVISORS = (1, 2, 2, 3, 4, 4, 6, 8, 12, n, n, m, m, 2 * m, 4 * n, n * m, n * n, n + 1, m - 1, 2 * m - 3, n + m, z + 1)
ODD_DIVISORS = (m // 2, (n + 3) // 4, ix.maximum(z, 1), ix.minimum(n, 3), n * m - n, j + 1, i + m, 5 - j, 8 - m % 4)


def formula(rng, depth, leaves=(i, j, k, p, i, j, k, p, h, n, m, z)):
    """A tree of (operation, left, right). Splits that are joined again are likely, as they are after reshapes."""
    if depth == 0 or rng.random() < 0.12:
        return rng.choice(leaves if rng.random() < 0.8 else CONSTANTS)
    left = formula(rng, depth - 1, leaves)
    divisor, other = (rng.choice(DIVISORS if rng.random() < 0.85 else ODD_DIVISORS) for _ in range(2))
    match rng.choice(["+", "-", "*", "//", "//", "%", "%", "ceil_div", "min", "max", "flatten", "flatten", "join"]):
        case "//" | "%" | "ceil_div" as name:
            return name, left, divisor
        case "*":
            return "*", left, rng.choice(CONSTANTS) if rng.random() < 0.6 else formula(rng, 1, leaves)
        case "flatten":
            return "total", ("*", left, divisor), formula(rng, depth - 1, leaves)
        case "join":
            high = rng.choice([("//", left, divisor), ("%", ("//", left, divisor), other)])
            scale = rng.choice((1, 1, 2, -1, n))
            return (
                "total",
                ("*", high, rng.choice([divisor, divisor, other]) * scale),
                ("*", ("%", left, divisor), scale),
            )
        case name:
            return name, left, formula(rng, depth - 1, leaves)


def symbolic(tree):
    return OPERATIONS[tree[0]][0](symbolic(tree[1]), symbolic(tree[2])) if isinstance(tree, tuple) else tree


def numeric(tree, points):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][1](numeric(tree[1], points), numeric(tree[2], points))
    return ix.evaluate(tree, points)


def used(tree):
    return used(tree[1]) | used(tree[2]) if isinstance(tree, tuple) else ix.symbols(tree)


def points_for(*trees):
    return GRIDS[any(AXES[3] in used(tree) for tree in trees)]


def seeded(test):
    options = settings(max_examples=250, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    return options(given(rng=st.randoms(use_true_random=True))(test))


@seeded
def test_simplification_keeps_the_value(rng):
    tree = formula(rng, 4)
    points = points_for(tree)
    assert np.all(ix.evaluate(symbolic(tree), points) == numeric(tree, points)), tree


@seeded
def test_digits_that_only_just_fit_or_only_just_carry(rng):
    """Rules about `(radix * high + low) // divisor` go wrong when `low` is one outside the radix."""
    low, radix = rng.choice([(i, n), (j, 4), (k, 2 * m), (p, n * m), (2 * j, 8), (4 * i + j, 4 * n), (p % 3, 3)])
    low = rng.choice([low, radix - 1 - low]) + rng.choice((-1, 0, 1))
    high = rng.choice((i, j, k, -p, n, k - 3)) * rng.choice((1, 1, 2, 3))
    x, divisor = high * radix + low, radix * rng.choice((1, 2, 3, n, m))
    for tree in (("//", x, divisor), ("%", x, divisor)):
        assert np.all(ix.evaluate(symbolic(tree), GRIDS[0]) == numeric(tree, GRIDS[0])), tree


@seeded
def test_bounds_of_products_whose_factors_change_sign(rng):
    signed = ((j - 2) // 2, (i - 3) // 2, ix.minimum(k - 2, 1), ix.maximum(-j, -2), (n - 4) // 2, ix.minimum(z - 1, 1))
    x = rng.choice((1, -1)) * ix.product(rng.choice((*signed, i, j, m)) for _ in range(rng.randint(2, 3)))
    values = ix.evaluate(x, GRIDS[0])
    if ends := ix.bounds(x):
        low, high = (ix.evaluate(end, GRIDS[0]) for end in ends)
        assert np.all((low <= values) & (values <= high)), x
    assert not ix.at_most(int(np.min(values)) + 1, x), x


@seeded
def test_an_expression_prints_as_python(rng):
    tree = formula(rng, 3)
    points, x = points_for(tree), symbolic(tree)
    names = {symbol.name: values for symbol, values in points.items()} | {"min": np.minimum, "max": np.maximum}
    assert np.all(eval(str(x), names) == numeric(tree, points)), tree


@seeded
def test_bounds_hold_and_mention_only_sizes(rng):
    tree = formula(rng, 3)
    points = points_for(tree)
    if ends := ix.bounds(symbolic(tree)):
        assert all(map(ix.is_size, ends))
        low, high = (ix.evaluate(end, points) for end in ends)
        values = numeric(tree, points)
        assert np.all((low <= values) & (values <= high)), tree


@seeded
def test_at_most_proves_nothing_false(rng):
    """It is asked about the nearest false claim."""
    leaves = rng.choice([(n, m, z), (i, j, k, p, h, n, m, z)])
    a, b = formula(rng, 3, leaves), formula(rng, 2, leaves)
    points = points_for(a, b)
    gap = numeric(b, points) - numeric(a, points)
    assert not ix.at_most(symbolic(a) + int(np.min(gap)) + 1, symbolic(b)), (a, b)
    assert not ix.at_most(symbolic(b), symbolic(a) + int(np.max(gap)) - 1), (a, b)


@seeded
def test_substitute_commutes_with_evaluation(rng):
    tree = formula(rng, 3)
    inner = {axis: ("%", formula(rng, 2), axis.stop) for axis in AXES if axis.expr != h and rng.random() < 0.5}
    points = points_for(tree, *inner.values())
    result = ix.substitute(symbolic(tree), {axis: symbolic(value) for axis, value in inner.items()})
    moved = points | {axis: numeric(value, points) for axis, value in inner.items()}
    assert np.all(ix.evaluate(result, points) == numeric(tree, moved)), (tree, inner)


@seeded
def test_substituting_every_symbol_gives_the_number(rng):
    tree = formula(rng, 3)
    points = points_for(tree)
    place = rng.randrange(len(points[N]))
    point = {symbol: int(values[place]) for symbol, values in points.items()}
    assert ix.substitute(symbolic(tree), point) == numeric(tree, point), (tree, point)


@seeded
def test_stride_of_is_the_step_everywhere(rng):
    axis = rng.choice(AXES)
    tree = ("+", formula(rng, 2), ("*", axis.expr, formula(rng, 1)))
    points = points_for(tree)
    if (stride := ix.stride_of(symbolic(tree), axis)) is not None:
        assert ix.is_size(stride)
        step = numeric(tree, points | {axis: points[axis] + 1}) - numeric(tree, points)
        at_the_end = points[axis] + 1 == ix.evaluate(axis.stop, points)
        assert np.all(at_the_end | (step == ix.evaluate(stride, points))), (tree, axis)


@seeded
def test_divides_proves_nothing_false(rng):
    tree, divisor = ("*", formula(rng, 2), rng.choice(CONSTANTS)), rng.choice((2, 3, 4))
    if ix.divides(divisor, symbolic(tree)):
        assert np.all(numeric(tree, points_for(tree)) % divisor == 0), tree


@seeded
def test_flatten_undoes_unflatten_without_a_trace(rng):
    shape = [rng.choice((1, 2, 3, 4, n, m, 2 * m)) for _ in range(rng.randint(1, 4))]
    if (count := ix.product(shape)) != 1:
        position = ix.axis_symbol("q", count).expr
        assert flatten(unflatten(position, shape), shape) == position, shape


@pytest.mark.parametrize(
    ("expression", "simplified"),
    [
        ((4 * i + j) // 4, i),
        ((4 * i + j) % 4, j),
        ((4 * i + j) // 12, i // 3),
        ((k * n + i) // n, k),
        ((n - 1 - i) % n, n - 1 - i),
        ((i - n) // n, -1),
        (p // 2 // 3, p // 6),
        (p % 12 % 4, p % 4),
        (ix.total((p // 4 * 4, p % 4)), p),
        (ix.total((p // 4 % 3 * 4, p % 4)), p % 12),
        (ix.minimum(i, n), i),
        (ix.maximum(n // 2, n), n),
    ],
    ids=str,
)
def test_addresses_stay_affine(expression, simplified):
    assert expression == simplified


def test_equal_expressions_are_one_object_even_after_pickling():
    x = (i + j) * (n + 1) // 3
    assert x is (n * j + j + i + i * n) // 3
    assert pickle.loads(pickle.dumps(x)) is x


def test_proofs_about_many_atoms_take_few_steps(monkeypatch):
    """Slices and concats of symbolic sizes make such sums, and a search of every case would never end."""
    at_most, steps = ix.at_most, itertools.count()

    def counted(a, b):
        assert next(steps) < 20_000
        return at_most(a, b)

    monkeypatch.setattr(ix, "at_most", counted)
    sizes = [ix.size_symbol(f"s{number}").expr for number in range(24)]
    assert at_most(sum(size // 2 for size in sizes), sum(sizes))
    assert not at_most(sum(size // 2 for size in sizes), n)
    assert not at_most(sum(ix.minimum(size, 7) for size in sizes), n)
    extent = z
    for start in range(1, 9):
        extent = ix.maximum(ix.minimum(extent, 100 - start) - ix.minimum(extent, start), 0)
    assert ix.substitute(extent, {Z: 90}) == 54
