"""An executable's guards as Python text, which is their only meaning.

The same text decides a real call and answers the compiler's question whether a call would fit, so the two agree.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache

from fx_fuser.runtime.executable import Formula, Guards, TensorGuard
from fx_fuser.target import VECTOR_BYTES

_CHAIN = 64  # operands of one `a | b | ...`, which Python's compiler recurses along


def guard_lines(guards: Guards, device_index: int | None, guarded: bool, give_up: str) -> list[str]:
    """Lines that name the sizes and addresses of the arguments `a0`, `a1`..., and run `give_up` if those do not fit.

    With `guarded`, the caller vouches for the dtypes, devices and shapes, as Dynamo's guards do.
    """
    lines = []
    if not guarded and (wrong := [test for tensor in guards.tensors for test in _type_tests(tensor)]):
        lines += [f"if {' or '.join(wrong)}:", f"    {give_up}"]
    given = [f"a{s.argument}" if s.kind == "value" else f"a{s.argument}.{s.kind}({s.axis})" for s in guards.sizes]
    bindings, tests = _numeric_tests(guards, given)
    lines += bindings
    lines += [f"in{tensor.argument} = a{tensor.argument}.data_ptr()" for tensor in guards.tensors]
    tests += [test for tensor in guards.tensors for test in _layout_tests(tensor, guarded)]
    return [*lines, f"if {' or '.join([f'current_device() != {device_index}', *tests])}:", f"    {give_up}"]


def admits(guards: Guards, sizes: Sequence[int], misaligned: Collection[int]) -> bool:
    """Whether a call fits that has these values for `guards.sizes`, the expected layouts, and these odd addresses."""
    return _admission(guards)(sizes, misaligned)


@lru_cache(maxsize=4096)
def _admission(guards: Guards) -> Callable[[Sequence[int], Collection[int]], bool]:
    bindings, tests = _numeric_tests(guards, [f"sizes[{place}]" for place in range(len(guards.sizes))])
    bindings += [f"in{tensor.argument} = {tensor.argument} in misaligned" for tensor in guards.tensors]
    return define("admits", "sizes, misaligned", [*bindings, f"return not ({' or '.join(tests) or False})"], {})


def define(name: str, parameters: str, lines: Iterable[str], scope: dict[str, object]) -> Callable:
    """The function with this body, whose globals are `scope`."""
    source = f"def {name}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    exec(compile(source, "<fx_fuser segment>", "exec"), scope)
    return scope[name]  # type: ignore[return-value]


def tuple_text(items: Iterable[Formula]) -> str:
    return "(" + "".join(f"{item}, " for item in items).rstrip() + ")"


def _numeric_tests(guards: Guards, given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The lines that name the sizes, and the tests of sizes and addresses. A test is true if the call does not fit."""
    bindings, tests = [], []
    for size, value in zip(guards.sizes, given, strict=True):
        if size.value is not None:
            tests.append(f"{value} != {size.value}")
        elif size.factor == 1:
            bindings.append(f"{size.name} = {value}")
        else:
            bindings.append(f"{size.name}, {size.name}_rest = divmod({value}, {size.factor})")
            tests.append(f"{size.name}_rest")
    tests += [f"{condition} < 0" for condition in guards.conditions]
    aligned = [f"in{tensor.argument}" for tensor in guards.tensors if tensor.aligned]
    for first in range(0, len(aligned), _CHAIN):
        tests.append(f"({' | '.join(aligned[first : first + _CHAIN])}) % {VECTOR_BYTES}")
    if odd := [f"in{tensor.argument} % {VECTOR_BYTES}" for tensor in guards.tensors if not tensor.aligned]:
        tests.append(f"not ({(' and ' if guards.misalignment == 'all' else ' or ').join(odd)})")
    return bindings, tests


def _type_tests(tensor: TensorGuard) -> Iterator[str]:
    name = f"a{tensor.argument}"
    yield f"getattr({name}, 'dtype', None) is not {tensor.dtype}"
    yield f"{name}.device != device or {name}.dim() != {len(tensor.shape)}"
    yield f"is_lazy({name})"


def _layout_tests(tensor: TensorGuard, guarded: bool) -> Iterator[str]:
    name, shape, strides = f"a{tensor.argument}", tensor.shape, tensor.strides
    if not guarded:
        yield f"{name}.shape != {tuple_text(shape)}"
    if 0 in shape or all(size == 1 for size in shape):
        return
    # The stride of an axis with one element can be anything, so a quick mismatch is looked at again.
    exact = [
        f"{name}.stride({axis}) != {stride}" + ("" if isinstance(size, int) else f" and {size} != 1")
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if size != 1
    ]
    yield f"{name}.stride() != {tuple_text(strides)} and ({' or '.join(exact)})"
