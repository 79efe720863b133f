"""What a caller can see of a call, and how it must agree with eager."""

from dataclasses import dataclass

from tests.fuzz.bounds import Bounds


class Mismatch(AssertionError):
    """The message starts with the kind of difference."""


@dataclass(frozen=True)
class Outcome:
    results: list
    arguments: list  # as the call left them

    @classmethod
    def of(cls, function, arguments):
        return cls(list(function(*arguments)), arguments)

    def tensors(self):
        """The results, and all the memory of each argument, so that a write between its elements shows."""
        whole = (x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0) for x in self.arguments)
        named = {f"result {place}": x.detach() for place, x in enumerate(self.results)}
        return named | {f"the storage of input {place}": x for place, x in enumerate(whole)}

    def layouts(self):
        """Each result's strides, and where it lies in the first tensor that has its storage."""
        owners = {}
        for name, x in (*enumerate(self.arguments), *((f"result {n}", y) for n, y in enumerate(self.results))):
            owner, start = owners.setdefault(id(x.untyped_storage()), (name, x.storage_offset()))
            if isinstance(name, str):
                strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
                yield f"strides {strides} at {x.storage_offset() - start} in {owner}" if x.numel() else "no elements"


def intervals(program, call):
    """What each tensor of the outcome may hold."""
    arguments = program.arguments(call)
    with Bounds() as bounds:
        outcome = Outcome.of(program.with_gradients(program.function()), arguments)
    return {name: bounds.of(x) for name, x in outcome.tensors().items()}


def compare_values(found, allowed):
    tensors = found.tensors()
    if tensors.keys() != allowed.keys():
        raise Mismatch(f"count: got {list(tensors)}, and eager {list(allowed)}")
    for name, interval in allowed.items():
        if interval is not None:
            _require_within(name, tensors[name].cpu(), interval)


def _require_within(name, x, interval):
    wrong = interval.misses(x)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        ends = dict.fromkeys(end[at].item() for end in (interval.low, interval.high))
        raise Mismatch(
            f"values: {name} is wrong in {int(wrong.sum())} of {x.numel()} elements, "
            f"first at {list(at)} with {x[at].item()} for {' to '.join(map(str, ends))}"
        )


def compare_types(found, eager):
    ours, theirs = ([(x.dtype, list(x.shape)) for x in outcome.results] for outcome in (found, eager))
    if ours != theirs:
        raise Mismatch(f"types: got {ours}, and eager {theirs}")


def compare_layouts(found, eager, traced):
    """Tracing can change a layout before the compiler sees it. Each of `traced` makes an outcome of tracing alone."""
    ours, theirs = list(found.layouts()), list(eager.layouts())
    wrong = [place for place, layout in enumerate(ours) if layout != theirs[place]]
    for outcome in traced:
        if wrong:
            layouts = list(outcome().layouts())
            wrong = [place for place in wrong if ours[place] != layouts[place]]
    for place in wrong:
        raise Mismatch(f"layout: result {place} has {ours[place]}, and in eager {theirs[place]}")
