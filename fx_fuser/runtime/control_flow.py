"""Branches and loops around compiled bodies. Each function takes the arguments of the higher-order op that it runs.

torch's own versions dispatch in Python on each call, and its `scan` runs the body once more than it has rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Values = Sequence[Any]
Function = Callable[..., Any]


def invoke(body: Function, identifier: object, *operands: Any) -> Values:
    return body(*operands)


def cond(predicate: Any, if_true: Function, if_false: Function, operands: Values) -> Values:
    return (if_true if predicate else if_false)(*operands)


def while_loop(goes_on: Function, body: Function, carried: Values, constant: Values) -> Values:
    last = None
    for last in _iterations(goes_on, body, carried, constant):  # noqa: B007
        pass
    return [x.clone() if isinstance(x, Tensor) else x for x in carried] if last is None else last


def while_loop_stacked(goes_on: Function, body: Function, carried: Values, constant: Values) -> Values:
    """The values after every iteration, for a backward. With no iteration, the values that came in."""
    return _stacked(list(_iterations(goes_on, body, carried, constant)) or [carried])


def scan(body: Function, carried: Values, rows: Sequence[Tensor], constant: Values) -> Values:
    count, results = len(carried), []
    for row in zip(*(x.unbind() for x in rows), strict=True):
        values = body(*carried, *row, *constant)
        carried = values[:count]
        results.append(values[count:])
    return [*carried, *_stacked(results)]


def map_rows(body: Function, rows: Sequence[Tensor], constant: Values) -> Values:
    return scan(body, (), rows, constant)


def _iterations(goes_on: Function, body: Function, carried: Values, constant: Values) -> Iterator[Values]:
    while goes_on(*carried, *constant)[0]:
        carried = body(*carried, *constant)
        yield carried


def _stacked(results: Sequence[Values]) -> Values:
    """A body gives None for a gradient that nothing needs."""
    return [
        torch.stack(column) if isinstance(column[0], Tensor) else column[0] for column in zip(*results, strict=True)
    ]
