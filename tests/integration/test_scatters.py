"""Gathers and scatters as models have them: an embedding's gradient, an expert layer and a graph's edges."""

import pytest
import torch
import torch.nn.functional as F

from fx_fuser.ir.loop.scalars import Load
from fx_fuser.target import Target
from tests.support.compiling import bodies_of, program_of, tensor
from tests.support.watching import assert_like_eager


def atomics(bodies):
    return [store for body in bodies for store in body.part.stores if store.combine]


def tied(table, ids):
    return F.linear(F.embedding(ids, table, padding_idx=5).sum(1), table).tanh()


def indexed(table, ids):
    return table[ids - 7]


@pytest.mark.parametrize(("fn", "dynamic"), [(tied, False), (tied, True), (indexed, False)])
def test_a_tables_gradient_is_summed_in_float32_without_a_copy_of_the_table(fn, dynamic, device, watch):
    table = (torch.randn(4096, 16, device=device) / 40).bfloat16().requires_grad_()
    ids = torch.randint(4, 12, (20, 40), device=device)  # a hundred addends for each row
    if dynamic:
        torch._dynamo.mark_dynamic(ids, 1)
    exact = table.detach().double().requires_grad_()
    for run, weight in ((watch.compile(fn), table), (fn, exact)):
        run(weight, ids).sum().backward()
    assert (table.grad - exact.grad).norm() < 2**-7 * exact.grad.norm()
    assert torch.equal(table.grad.any(1), exact.grad.any(1))
    written = {buffer for launch in watch.launches for part in launch.parts for buffer in part.writes}
    assert not [x for x in written if x.dtype == torch.float32 and x.span == table.numel()]


def test_a_tiny_table_takes_its_many_gradients_in_several_copies(device):
    def build():
        return F.embedding, [
            (torch.randint(2, (65, 64), device=device), torch.ones(2, 4, device=device).requires_grad_())
        ]

    watch = assert_like_eager(build)
    assert [store.buffer.span for launch in watch.launches for store in atomics(launch.bodies)] == [16 * 2 * 4]


def copied_back(rows, order):
    return torch.empty_like(rows).index_copy_(0, order, rows)


def gathered_back(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return rows[inverse]


@pytest.mark.parametrize(("unsort", "dynamic"), [(copied_back, False), (copied_back, True), (gathered_back, False)])
def test_an_expert_layer_scatters_no_rows(unsort, dynamic, device):
    def experts(x, weight):
        shares, chosen = x[:, :3], x[:, 3:6].abs().long()
        order = chosen.flatten().argsort(stable=True)
        rows = unsort(x[order // 3] @ weight, order)
        return (rows.view(len(x), 3, -1) * shares[..., None]).sum(1)

    def build():
        return experts, [[torch.randn(s, device=device, requires_grad=True) for s in ((25, 20), (20, 24))]]

    watch = assert_like_eager(build, dynamic=dynamic)
    scatters = [part for launch in watch.launches for part in launch.parts if part.scatters]
    assert scatters and all(x.dtype == torch.int64 for part in scatters for x in part.writes)


def test_an_order_that_misses_rows_stays_a_scatter(device):
    def fn(base, keys, rows):
        order = keys.argsort()
        return (
            base.index_copy(0, order, rows),
            base[:3].index_add(0, order // 2, rows),
            base[:5].index_add(0, order, rows),
        )

    assert_like_eager(lambda: (fn, [[torch.randn(shape, device=device) for shape in ((7, 4), (5,), (5, 4))]]))


def spread(nodes, source, target):
    return torch.zeros_like(nodes).index_add(0, target, nodes[source])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_are_added_in_vectors(dtype, device):
    def fn(target, *rows):
        return [x.new_ones(50, x.shape[1]).index_add(0, target, x) for x in rows]

    def build():
        rows = (torch.randint(-4, 4, (40, width), device=device).to(dtype) for width in (24, 12, 6, 5))
        return fn, [(torch.randint(9, (40,), device=device), *rows)]

    source = "".join(launch.kernel.source for launch in assert_like_eager(build).launches)
    widths = [f"atomic_add<{width}>" in source for width in (2, 4, 8)]
    assert widths == [True, True, dtype.itemsize == 2] and "atomic_add(" in source


@pytest.mark.parametrize(("arch", "elements"), [(80, 1), (90, 4)])
def test_neighbouring_threads_add_to_neighbouring_addresses(arch, elements):
    edges = tensor(50_000, dtype=torch.int64)
    *_, body = bodies_of(program_of(spread, tensor(9000, 128, dtype=torch.float32), edges, edges, target=Target(arch)))
    assert atomics([body]) and body.schedule.tilings[-1].vector == elements and not body.schedule.banded


def test_many_edges_take_a_computed_table_from_memory_a_band_at_a_time():
    def fn(a, b, source, target):
        return spread((a * b.exp()).tanh(), source, target)

    nodes, edges = tensor(100_000, 128, dtype=torch.float32), tensor(1_500_000, dtype=torch.int64)
    program = program_of(fn, nodes, torch.empty_like(nodes), edges, torch.empty_like(edges))
    *_, body = bodies_of(program)
    assert body.schedule.banded and sum(load.dtype == torch.float32 for load in body.part.find(Load)) == 1
    assert max(buffer.span for body in bodies_of(program) for buffer in body.part.writes) == nodes.numel()
