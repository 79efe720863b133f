"""Custom ops that write to their arguments, and that note where each written tensor lay."""

import torch

addresses = []


@torch.library.custom_op("writing::add_into", mutates_args=["target"])
def add_into(target: torch.Tensor, source: torch.Tensor) -> None:
    addresses.append(target.data_ptr())
    target.add_(source)


@torch.library.custom_op("writing::swap", mutates_args=["a", "b"])
def swap(a: torch.Tensor, b: torch.Tensor) -> None:
    addresses.extend((a.data_ptr(), b.data_ptr()))
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


@torch.library.custom_op("writing::double_all", mutates_args=["targets", "extra"])
def double_all(targets: list[torch.Tensor], extra: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    before = targets[0].sum()
    for target in (*targets, *([] if extra is None else [extra])):
        addresses.append(target.data_ptr())
        target.mul_(2)
    return before, targets[0].sum()


@double_all.register_fake
def _(targets, extra):
    return targets[0].new_empty(()), targets[0].new_empty(())


@torch.library.custom_op("writing::negate", mutates_args=["target"])
def negate(target: torch.Tensor) -> torch.Tensor:
    """Returns the old value."""
    addresses.append(target.data_ptr())
    old = target.clone(memory_format=torch.contiguous_format)
    target.neg_()
    return old


@negate.register_fake
def _(target):
    return target.new_empty(target.shape)
