"""How `mma.sync.m16n8k16` spreads a matmul's few rows over the lanes of a warp.

A schedule for tensor cores ends with the tilings of m, n and k. It says that a thread holds all of m, and that the
lanes are 8 along n by 4 along k: lane `4 * g + t`. That is so for the weights, which are the instruction's A operand.
But the instruction shares m among the lanes, in two ways:

    a lane supplies the row       g // 2 + 4 * (g % 2)    of each 8, as a column of B
    and receives the results for  t                       of each 4, already summed over the lanes along k

Any order of rows would do. This one gives a lane a second result only when there are more than four rows.
"""

from dataclasses import replace

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.schedule.schedule import Tiling

LANES_ALONG_N, LANES_ALONG_K = 8, 4


def supplied(m: Tiling) -> Tiling:
    """The tiling in which the lanes supply the rows."""
    return replace(m, threads=LANES_ALONG_N, unroll=-(-m.unroll // LANES_ALONG_N))


def supplier(g: Index) -> Index:
    """The thread digit of that tiling, in the lanes whose digit along n is `g`."""
    return ix.total([g // 2, g % 2 * LANES_ALONG_K])


def received(m: Tiling) -> Tiling:
    """The tiling in which the lanes receive the results. Its thread digit is the lane's digit along k."""
    return replace(m, threads=LANES_ALONG_K, unroll=-(-m.unroll // LANES_ALONG_K))
