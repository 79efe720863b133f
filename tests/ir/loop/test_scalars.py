import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.loop import scalars as sc

i = ix.axis_symbol("i", 100).expr
x = sc.load(sc.Buffer("in", 0, torch.int64, 100, True), i)


def compared(p, q):
    return sc.apply("eq", sc.apply("add", x, p), q)


def test_a_position_on_both_sides_of_an_equation_cancels():
    twice = sc.apply("mul", sc.const(2, torch.int64), sc.position(i))
    assert compared(twice, sc.position(2 * i + 7)).operands == (x, sc.const(7, torch.int64))


def test_positions_that_may_wrap_around_stay_integers():
    huge = sc.apply("mul", sc.const(1 << 62, torch.int64), sc.position(i))
    assert huge in sc.reachable([compared(huge, sc.position(i))])


def test_a_position_from_data_keeps_its_check():
    checked = sc.Checked(torch.int64, (x, sc.TRUE), 9)
    looked_up = sc.position(checked.symbol.expr)
    assert checked in sc.reachable([compared(looked_up, looked_up)])
