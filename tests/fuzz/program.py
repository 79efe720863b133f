"""A test program: inputs with their layouts, lines of PyTorch, and the names of its results."""

import re
import zlib
from dataclasses import dataclass, fields

import torch

from tests.support.writing import add_into, negate

_NAME = re.compile(r"\b[xv]\d+\b")


def names_in(text):
    return _NAME.findall(text)


def spelled(value):
    """A dataclass as source, without the fields that have their defaults."""
    given = ((field, getattr(value, field.name)) for field in fields(value))
    return f"{type(value).__name__}({', '.join(f'{f.name}={x!r}' for f, x in given if x != f.default)})"


@dataclass(frozen=True)
class Input:
    name: str
    shapes: tuple  # one for each call
    dtype: torch.dtype = torch.float32
    order: tuple = ()  # of the axes in memory, outermost first
    step: int = 1  # between neighbours along the innermost axis
    padding: int = 0  # after each row
    offset: int = 0
    expanded: tuple = ()  # the axes with a stride of zero
    data: str = "whole"  # or "real", "any" integer of the dtype, or "special" for whole numbers among infs and NaNs
    grad: bool = False

    def make(self, call, device="cpu"):
        shape = self.shapes[call]
        strides, reach = [0] * len(shape), self.step
        for place, axis in enumerate(reversed(self.order or range(len(shape)))):
            if axis not in self.expanded:
                strides[axis] = reach
                reach = reach * max(1, shape[axis]) + (self.padding if place == 0 else 0)
        storage = self._numbers(self.offset + reach, call).to(device)
        return storage.as_strided(shape, strides, self.offset).detach().requires_grad_(self.grad)

    def _numbers(self, count, call):
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()) + call)
        if self.data == "real":
            return (2 * torch.randn(count, generator=generator)).to(self.dtype)
        if self.data == "any":
            return torch.randint(-(2**62), 2**62, (count,), generator=generator).to(self.dtype)
        low, high = (0, 2) if self.dtype == torch.bool else (-4, 5) if self.dtype.is_signed else (0, 9)
        numbers = torch.randint(low, high, (count,), generator=generator).to(self.dtype)
        if self.data == "special":
            for special in (torch.nan, torch.inf, -torch.inf):
                numbers[torch.randint(count, (1 + count // 200,), generator=generator)] = special
        return numbers


@dataclass(frozen=True)
class Program:
    inputs: tuple
    lines: tuple
    outputs: tuple
    cotangents: tuple = ()  # an output, and the input that holds its gradient

    @property
    def calls(self):
        return range(len(self.inputs[0].shapes))

    @property
    def mutates(self):
        return self.calls_custom_ops or any(" = " not in line for line in self.lines)

    @property
    def calls_custom_ops(self):
        return any("add_into(" in line or "negate(" in line for line in self.lines)

    def arguments(self, call, device="cpu"):
        return [given.make(call, device) for given in self.inputs]

    def function(self, device="cpu"):
        parameters = ", ".join(given.name for given in self.inputs)
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return [{', '.join(self.outputs)}]"))
        scope = namespace(device)
        exec(f"def program({parameters}):\n{body}", scope)
        return scope["program"]

    def with_gradients(self, function):
        """A function that gives the outputs, and then the gradients of the inputs that have one."""
        places = {given.name: place for place, given in enumerate(self.inputs)}

        def run(*arguments):
            outputs = function(*arguments)
            if not self.cotangents:
                return outputs
            gradients = torch.autograd.grad(
                [outputs[self.outputs.index(name)] for name, _ in self.cotangents],
                [x for x, given in zip(arguments, self.inputs, strict=True) if given.grad],
                [arguments[places[name]] for _, name in self.cotangents],
                allow_unused=True,
            )
            return [*outputs, *(gradient for gradient in gradients if gradient is not None)]

        return run

    def __str__(self):
        inputs = "".join(f"        {spelled(given)},\n" for given in self.inputs)
        lines = "".join(f"        {line!r},\n" for line in self.lines)
        cotangents = f"    cotangents={self.cotangents},\n" if self.cotangents else ""
        results = f"    outputs={self.outputs},\n{cotangents}"
        return f"Program(\n    inputs=(\n{inputs}    ),\n    lines=(\n{lines}    ),\n{results})"


def namespace(device):
    return {"torch": torch, "F": torch.nn.functional, "device": device, "add_into": add_into, "negate": negate}
