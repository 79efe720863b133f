"""Choosing between a graph's two backwards, by which of its outputs the caller has used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Boxed = Callable[[list[Any]], Any]


@dataclass(frozen=True, slots=True)
class Gradient:
    """An input of a backward. If its output was not used, it arrives as a `torch.Size`."""

    place: int
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # of its axes in memory
    is_ignored: bool  # by the lean backward


def by_absence(gradients: tuple[Gradient, ...], lean: Boxed, full: Boxed) -> Boxed:
    """A backward that runs `lean` if all that it ignores is absent, and makes zeros for what else is."""

    def run(inputs: list[Any]) -> Any:
        absent = [x for x in gradients if isinstance(inputs[x.place], torch.Size)]
        is_lean = all(x in absent for x in gradients if x.is_ignored)
        for x in absent:
            if not (is_lean and x.is_ignored):
                inputs[x.place] = torch.empty_permuted(inputs[x.place], x.order, dtype=x.dtype, device=x.device).zero_()
        return lean(inputs) if is_lean else full(inputs)

    return run
