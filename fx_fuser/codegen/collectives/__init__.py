"""Collectives: how the threads along a row work together. There is one for each kind of level in a nest.

A new one subclasses `Collective`, and is named in `collective_for`.
"""

from typing import assert_never

from fx_fuser.codegen.collectives.base import Collective
from fx_fuser.codegen.collectives.mma import TensorCores
from fx_fuser.codegen.collectives.reduce import Reductions
from fx_fuser.codegen.collectives.scan import Scans
from fx_fuser.codegen.collectives.sort import Sorts
from fx_fuser.codegen.frame import Frame
from fx_fuser.ir.loop.nest import Reducing, Scanning, Sorting


def collective_for(frame: Frame) -> Collective:
    match level := frame.nest.rows:
        case None:
            return Collective(frame)
        case Reducing() if frame.schedule.tensor_cores:
            return TensorCores(frame, level)
        case Reducing():
            return Reductions(frame)
        case Scanning():
            return Scans(frame, level)
        case Sorting():
            return Sorts(frame, level)
        case _:
            assert_never(level)
