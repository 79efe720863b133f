import torch
from expecttest import assert_expected_inline

from fx_fuser.ir import index as ix
from fx_fuser.ir import reducers
from fx_fuser.ir.tensor import build, views
from fx_fuser.ir.tensor.nodes import Fusion, Output
from fx_fuser.ir.tensor.printer import format_fusion


def test_every_kind_of_node_is_one_line():
    n, shift = ix.size_symbol("n"), ix.size_symbol("shift")
    x = build.tensor_input(0, (n.expr, 4), (4, 1), torch.bfloat16)
    flag = build.scalar_input(1, torch.bool)
    wide = build.apply("exp", build.cast(x, torch.float32))
    best = build.reduce(reducers.ARGMAX, wide, [1], "position")
    rows = build.iota(best.shape, lambda i: (i[0] + shift.expr) % n.expr)
    picked = build.scan(reducers.SUM, build.gather(wide, [rows, best]), 0)
    chosen = build.where(views.expand(flag, best.shape), picked, views.select(wide, 1, 3))
    padded = build.bitcast(views.pad(chosen, 0, 1, 0, -0.0), torch.int32)
    updated = build.scatter(x, views.select(x, 1, 0), [rows, best], reducers.SUM)
    fusion = Fusion((x, flag), (Output(padded, (1,)), Output(updated, (4, 1), x)), ((shift, 2),))
    assert_expected_inline(
        format_fusion(fusion),
        """\
shift = size(2)
in0: bfloat16[n, 4] = tensor(0, strides=[4, 1])
in1: bool[] = scalar(1)
t0: float32[1] = -0.0
t1: bool[n] = in1[]
t2: float32[n, 4] = cast(in0)
t3: float32[n, 4] = exp(t2)
t4: int64[n] = iota(((d0 + shift) % n))
t5: int64[n] = reduce(t3, by=argmax, axes=[1]).position
t6: float32[n] = gather(t3, at=[t4, t5])
t7: float32[n] = scan(t6, by=sum, axis=0)
t8: float32[n] = t3[d0, 3]
t9: float32[n] = where(t1, t7, t8)
t10: float32[n + 1] = concat(t0, t9, axis=0)
t11: int32[n + 1] = bitcast(t10)
t12: bfloat16[n] = in0[d0, 0]
t13: bfloat16[n, 4] = scatter(in0, t12, at=[t4, t5], by=sum)
out0 = store(t11, strides=[1])
out1 = store(t13, into=in0)""",
    )
