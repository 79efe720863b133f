"""How far a result may be from eager's, as a share of its size."""

from typing import NamedTuple

import torch


class Tolerance(NamedTuple):
    one_op: float  # such as a norm or a softmax, where only the order of a sum differs
    program: float  # such as a model and its gradients, through which those differences grow


TOLERANCE = {
    torch.float64: Tolerance(1e-11, 1e-10),
    torch.float32: Tolerance(1e-4, 2e-4),
    torch.float16: Tolerance(3e-3, 4e-3),
    torch.bfloat16: Tolerance(2e-2, 3e-2),
}
