"""Tiny parts, written by hand. A buffer is named as a plan prints it: "in0", "out0" or "tmp0"."""

from functools import reduce
from textwrap import dedent

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.printer import format_part
from fx_fuser.ir.reducers import SUM


def axes(**extents):
    """An index for each axis: `i, j = axes(i=8, j=4)`."""
    return [ix.axis_symbol(name, extent).expr for name, extent in extents.items()]


def over(*indices):
    return frozenset(index.atom for index in indices)


def buffer(name, aligned=True):
    return sc.Buffer(name[:-1], int(name[-1]), torch.float32, 1 << 20, aligned)


def load(name, index, aligned=True):
    return sc.load(buffer(name, aligned), index)


def store(name, index, value):
    return sc.store(buffer(name), index, value)


def add(*values):
    return reduce(lambda a, b: sc.apply("add", a, b), values)


def total(value, *indices):
    """The sum of a value along these axes."""
    return sc.member(sc.Accumulate(value.dtype, (value,), SUM, over(*indices), False), "value")


def running_total(value, index):
    return sc.Prefix(value.dtype, (value,), SUM, index.atom)


def part(indices, *stores, **fields):
    return Part(tuple(index.atom for index in indices), stores, **fields)


def assert_prints(part, text):
    assert format_part(part) == dedent(text).strip()
