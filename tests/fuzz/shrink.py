"""Making a failing case small, one step at a time, while it fails in the same way."""

import re
import time
from dataclasses import MISSING, fields, replace

import torch

from tests.fuzz.program import Input, names_in, namespace
from tests.fuzz.run import Case, Way


def shrink(failure, run, seconds):
    """`run(cases)` gives their failures."""
    deadline, tried = time.monotonic() + seconds, {failure.case}
    while True:
        for case in _smaller(failure.case):
            if time.monotonic() > deadline:
                return failure
            if case not in tried and _runs_in_eager(case.program):
                tried.add(case)
                if same := [other for other in run([case]) if other.kind == failure.kind]:
                    (failure,) = same
                    break
        else:
            return failure


def _smaller(case):
    program, way = case.program, case.way
    for field in fields(Way):
        if field.name != "dynamic" or len(program.calls) == 1:
            yield Case(program, replace(way, **{field.name: field.default}))
    for step in (_fewer_calls, _fewer_outputs, _fewer_lines, _plainer_inputs, _shorter_axes):
        yield from (Case(_without_dead_code(smaller), way) for smaller in step(program))


def _fewer_calls(program):
    for call in reversed(program.calls) if len(program.calls) > 1 else ():
        inputs = (replace(x, shapes=x.shapes[:call] + x.shapes[call + 1 :]) for x in program.inputs)
        yield replace(program, inputs=tuple(inputs))


def _fewer_outputs(program):
    yield replace(program, cotangents=(), inputs=tuple(replace(x, grad=False) for x in program.inputs))
    defined = [line.split(" = ")[0] for line in program.lines if " = " in line]
    choices = [(name,) for name in defined if program.outputs != (name,) and program.outputs]
    choices += [tuple(y for y in program.outputs if y != name) for name in program.outputs]
    for outputs in choices:
        yield replace(program, outputs=outputs, cotangents=tuple(c for c in program.cotangents if c[0] in outputs))


def _fewer_lines(program):
    """Drop a write, or put an operand or a new input in the place of a value."""
    scopes = [_evaluated(program, call) for call in program.calls]
    for place, line in reversed(list(enumerate(program.lines))):
        rest = program.lines[:place] + program.lines[place + 1 :]
        if " = " not in line:
            yield replace(program, lines=rest)
            continue
        name, *operands = dict.fromkeys(names_in(line))
        if name not in program.outputs:
            for operand in operands:
                yield replace(program, lines=tuple(re.sub(rf"\b{name}\b", operand, other) for other in rest))
            x = scopes[0][name]
            given = Input(name, tuple(tuple(scope[name].shape) for scope in scopes), x.dtype, grad=x.requires_grad)
            yield replace(program, inputs=(*program.inputs, given), lines=rest)


def _plainer_inputs(program):
    yield replace(program, inputs=tuple(_in_float32(x) for x in program.inputs))
    for x in program.inputs:
        for field in fields(Input):
            if field.default is not MISSING:
                plain = replace(x, **{field.name: field.default})
                yield replace(program, inputs=tuple(plain if other is x else other for other in program.inputs))


def _in_float32(x):
    return replace(x, dtype=torch.float32) if x.dtype.is_floating_point else x


def _shorter_axes(program):
    for size in sorted({n for x in program.inputs for shape in x.shapes for n in shape if n > 2}, reverse=True):
        for shorter in (2, size // 2):
            shapes = [tuple(tuple(shorter if n == size else n for n in s) for s in x.shapes) for x in program.inputs]
            inputs = (replace(x, shapes=new) for x, new in zip(program.inputs, shapes, strict=True))
            yield replace(program, inputs=tuple(inputs))


def _without_dead_code(program):
    needed, lines = {*program.outputs, *(name for _, name in program.cotangents)}, []
    for line in reversed(program.lines):
        if " = " not in line or names_in(line)[0] in needed:
            needed.update(names_in(line))
            lines.insert(0, line)
    inputs = tuple(x for x in program.inputs if x.name in needed) or program.inputs[:1]
    return replace(program, inputs=inputs, lines=tuple(lines))


def _evaluated(program, call):
    scope = namespace("cpu") | {x.name: x.make(call) for x in program.inputs}
    exec("\n".join(program.lines), scope)
    return scope


def _runs_in_eager(program):
    try:
        for call in program.calls:
            program.with_gradients(program.function())(*program.arguments(call))
    except Exception:
        return False
    return True
