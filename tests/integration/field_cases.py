"""Small programs of the kinds that fusion compilers have got wrong. Each gives a function and its calls' arguments."""

import torch

CASES = []


def case(builder):
    CASES.append(builder)
    return builder


@case
def expanded_axis_merged_by_reshape(device):
    """A reshape that cuts across an expanded axis must see its full extent."""

    def fn(x):
        wide = x[:, :, None].expand(3, 7, 10)
        return wide.reshape(42, 5) * 1.5, (wide.reshape(3, 70) + 1).sum(1)

    return fn, [(torch.randn(3, 7, device=device),)]


@case
def row_sum_beside_two_unit_axes(device):
    """Adjacent size-one axes must not make different rows share an accumulator."""

    def fn(x):
        return (x + 2).sum(3)

    return fn, [(torch.randn(1500, 1, 1, 6, device=device),)]


@case
def short_sum_over_broadcast_transposed_operands(device):
    """Operands that are transposed and then broadcast must keep their true strides in a short reduction."""

    def fn(a, b):
        return (a[:, :, None] * b[None, :, :]).sum(1)

    return fn, [(torch.randn(3, 37, device=device).t(), torch.randn(21, 3, device=device).t())]


@case
def one_element_state_updated_and_broadcast(device):
    """A one-element input updated in place must change once, and every reader must see that one new value."""

    def fn(tick, x):
        tick.add_(2)
        return x * tick

    return fn, [(torch.full((1,), start, device=device), torch.randn(48000, device=device)) for start in (1.0, 10.0)]


@case
def input_overwritten_by_its_own_transpose(device):
    """Every read of an input must finish before a permuted result is written back into it."""

    def fn(m):
        flipped = m.permute(0, 2, 1) + 0.25
        m.copy_(flipped)
        return m.sum(0)

    return fn, [(torch.randn(900, 7, 7, device=device),), (torch.randn(2, 150, 150, device=device),)]


@case
def identity_arithmetic_returns_fresh_tensor(device):
    """Multiplying by one or adding zero must give a new tensor that later writes to the input leave alone."""

    def fn(state, other):
        before = state * 1.0
        untouched = other + 0
        state.sub_(3)
        return before, untouched

    return fn, [(torch.randn(6, 11, device=device), torch.randn(5, device=device))]


@case
def pad_around_size_one_axis(device):
    """Padding a size-one axis must write the fill value, not repeat the single element."""

    def fn(column, point):
        pad = torch.nn.functional.pad
        return pad(column.exp(), (2, 3), value=-7.0), pad(point, (1, 0, 0, 2)) + 1

    return fn, [(torch.randn(9, 1, device=device), torch.full((1, 1), 4.0, device=device))]


@case
def cat_onto_rank_one_empty_with_negative_dim(device):
    """A rank-one empty operand must be skipped by cat and must not decide what a negative dim means."""

    def fn(history, fresh):
        return torch.cat((history, fresh.tanh()), -2) * 2

    return fn, [
        (torch.empty(0, device=device), torch.randn(2, 3, 5, 8, device=device)),
        (torch.randn(2, 3, 5, 8, device=device), torch.randn(2, 3, 1, 8, device=device)),
    ]


@case
def aligned_and_misaligned_slices_of_one_input(device):
    """When one input is read at several offsets, each read must use a width its own offset allows."""

    def fn(x):
        return x[:, 8:264] - x[:, 5:261] * x[:, 2:258]

    return fn, [(torch.randn(64, 272, device=device),)]


@case
def same_shape_inputs_at_different_storage_offsets(device):
    """Views and loads must start from each call's own storage offset, aligned or not."""

    def fn(x):
        return x[:, 3], x * 2 + 1

    pool = torch.randn(2100, device=device)
    return fn, [(pool[start : start + 2048].view(32, 64),) for start in (16, 0, 1, 6)]


@case
def integer_floor_division_stays_integer(device):
    """Integer floor division and remainder must be exact, integer typed and rounded toward minus infinity."""

    def fn(a, b):
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc")

    a = torch.tensor([17, -17, 0, -1, 12, 2**55 + 3, -(2**55) - 3], device=device)
    b = torch.tensor([5, -5, 1, -3, 7], device=device)
    return fn, [(a[:, None], b)]


@case
def byte_arithmetic_wraps_before_widening(device):
    """A uint8 intermediate must wrap modulo 256 before it is widened or compared."""

    def fn(a, b):
        total = a + b
        return total.to(torch.int32), (a * b).float(), total < a

    a = torch.arange(256, device=device).to(torch.uint8)
    return fn, [(a, a.roll(77))]


@case
def explicit_narrow_float_round_trip_is_kept(device):
    """A written cast to a 16-bit float and back must really round."""

    def fn(x):
        lost_half = x - x.half().float()
        lost_bfloat = x - x.bfloat16().float()
        return lost_half * 4096, lost_bfloat * 512

    return fn, [(torch.rand(13, 40, device=device) + 1,)]


@case
def float_floor_division_just_below_an_integer(device):
    """Float floor division must follow the exact quotient, not the rounded one."""

    def fn(value, width):
        return value // width

    value = torch.tensor([2.0, 3.0, 4.0, 7.0, -2.0, 9.0], device=device)
    width = torch.tensor([0.1, 0.2, 0.05, 0.4, -0.1], device=device)
    return fn, [
        (value[:, None], width),
        (value[:, None].double(), torch.tensor([0.1, 0.2, 0.05], dtype=torch.float64, device=device)),
    ]


@case
def extremum_of_all_infinite_rows(device):
    """The maximum of only -inf must be -inf and the minimum of only +inf must be +inf."""

    def fn(x):
        return x.amax(1) / 4, x.amin(1) / 4

    x = torch.randn(5, 45, device=device)
    x[1] = float("-inf")
    x[3] = float("inf")
    return fn, [(x,)]


@case
def adding_zero_clears_negative_zero(device):
    """Adding +0.0 turns -0.0 into +0.0, so it must not be simplified away."""

    def fn(x):
        whole = x.trunc()
        shifted = whole + 0.0
        return 1 / whole, 1 / shifted, shifted.signbit()

    return fn, [(torch.tensor([-0.75, -0.25, 0.25, -3.5, 2.5, -0.0], device=device),)]


@case
def index_select_along_size_one_axis(device):
    """Selecting along a size-one or expanded axis must give one slice per index."""

    def fn(row, zeros, picks):
        return row.index_select(0, zeros) + 1, row.expand(6, 12).index_select(0, picks) * 2

    zeros = torch.zeros(5, dtype=torch.int64, device=device)
    return fn, [(torch.randn(1, 12, device=device), zeros, torch.tensor([5, 0, 3], device=device))]


@case
def read_back_after_accumulating_into_one_bucket(device):
    """A gather must see the finished accumulation, even when there is only one bucket."""

    def fn(counts, bucket):
        totals = counts.new_zeros(1, 3).index_add(0, bucket, counts)
        return totals[bucket] - counts

    counts = torch.randint(1, 9, (3000, 3), device=device).float()  # whole numbers: any summing order is exact
    return fn, [(counts, torch.zeros(3000, dtype=torch.int64, device=device))]


@case
def flat_arg_extremum_of_permuted_tensor(device):
    """A flat argmax or argmin must count in logical order, not memory order."""

    def fn(x):
        y = x.permute(2, 0, 1) * 2
        return y.argmax(), y.argmin()

    x = torch.rand(4, 5, 9, device=device)
    x[1, 3, 2] = 5.0
    x[2, 0, 7] = -5.0
    return fn, [(x,)]


@case
def layer_norm_gradients_at_awkward_width(device):
    """Row and column reductions in a normalisation's gradient must ignore lanes past a width that does not split
    evenly.
    """

    def fn(x, gain, shift):
        return torch.nn.functional.layer_norm(x, (x.shape[1],), gain, shift).tanh()

    def make(rows, width):
        return tuple(
            torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, width), (width,), (width,))
        )

    return fn, [make(29, 8 * 131), make(53, 37)]


@case
def gradient_of_overwritten_slice_under_sum(device):
    """An expanded upstream gradient must be zeroed only where the slice was overwritten."""

    def fn(base, patch):
        return base.slice_scatter(patch, 0, 0, 4).sum(0)

    return fn, [
        (torch.randn(11, 6, device=device, requires_grad=True), torch.randn(4, 6, device=device, requires_grad=True))
    ]


@case
def column_sum_across_growing_and_revisited_shapes(device):
    """A reused kernel must get launch sizes for the current call, including shapes seen before."""

    def fn(x):
        return x.square().sum(0)

    shapes = [(40, 64), (48, 72), (48, 1000), (700, 33), (48, 72), (3, 9001), (1, 5), (40, 64)]
    return fn, [(torch.randn(shape, device=device),) for shape in shapes]


@case
def deep_chain_of_reconverging_branches(device):
    """Compile time and memory must follow the number of nodes, not the number of paths."""

    def fn(h):
        for _ in range(48):
            h = h * 0.97 + h.tanh() * 0.05
        return h

    return fn, [(torch.randn(19, device=device),)]


@case
def reduction_over_zero_length_axis(device):
    """Reducing an empty axis must fill the non-empty result with the identity."""

    def fn(x):
        return x.exp().sum(1) + 3, x.prod(1), (x > 0).all(1), x.sum(2)

    return fn, [(torch.randn(4, n, 5, device=device),) for n in (0, 3, 0)]
