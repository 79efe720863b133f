"""Real launches, through both compilers."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fx_fuser.runtime.devices import device_of
from fx_fuser.toolchain import build
from tests.toolchain.samples import kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ADD = kernel("add", body="out[blockIdx.x * 32 + threadIdx.x] += value;")


def target():
    return device_of(torch.device("cuda", 0)).target


def launcher(kernel, compiler):
    (launch,) = build([kernel], target(), compiler)

    def call(blocks, *arguments):
        stream = torch.cuda.current_stream().cuda_stream
        return launch(struct.pack("@QQ" + kernel.signature, blocks, stream, *arguments))

    return call


def zeros(count):
    return torch.zeros(count, dtype=torch.int32, device="cuda")


def test_launches_from_a_new_thread_and_in_order(compiler):
    (launch,) = build([ADD], target(), compiler)
    out = zeros(32 * 1000)
    packed = struct.pack("@QQPi", 1000, 0, out.data_ptr(), 3)
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(launch, packed).result() == 0
    assert [launch(packed) for _ in range(99)] == [0] * 99
    assert out.unique().tolist() == [300]


def test_a_first_launch_under_capture(compiler):
    body = "shared_memory<int>(80000)[threadIdx.x] = value; sync_block(); *out = *shared_memory<int>(80004);"
    roomy, add = launcher(kernel("roomy", body=body, shared_bytes=90_000), compiler), launcher(ADD, compiler)
    out, graph = zeros(32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        codes = [roomy(1, out.data_ptr(), 10), add(1, out.data_ptr(), 1)]
    graph.replay()
    graph.replay()
    assert codes == [0, 0]
    assert out.tolist() == [11] + [2] * 31


def test_a_large_struct(compiler):
    table = kernel(
        "table",
        before="struct Table { long long values[480]; int extra; };",
        parameters="int* out, bool negate, const __grid_constant__ Table table",
        signature="P?480qi",
        body="*out = (negate ? -1 : 1) * table.values[479] + table.extra;",
    )
    out = zeros(1)
    assert launcher(table, compiler)(1, out.data_ptr(), True, *range(480), 1000) == 0
    assert out.item() == 1000 - 479


def test_a_whole_hopper_has_clusters_of_eight():
    if target().arch != 90 or "MIG" in torch.cuda.get_device_name():
        pytest.skip("needs a whole H100 or H200")
    assert target().max_cluster == 8


def test_clusters(compiler):
    if target().max_cluster < 4:
        pytest.skip("needs clusters")
    body = 'asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(value)); out[blockIdx.x] = value;'
    out = zeros(8)
    assert launcher(kernel("ranks", body=body, cluster=4), compiler)(8, out.data_ptr(), 0) == 0
    assert out.tolist() == [0, 1, 2, 3] * 2


def test_a_refused_launch_does_not_trouble_torch(compiler):
    out = zeros(1)
    assert launcher(kernel("greedy", shared_bytes=1 << 20), compiler)(1, out.data_ptr(), 0) != 0
    assert (out + 1).item() == 1


def test_products_round_before_they_are_added(compiler):
    unfused = kernel("unfused", "float* out, float a, float b", "Pff", "*out = a * a + b;")
    out = torch.ones(1, device="cuda")
    assert launcher(unfused, compiler)(1, out.data_ptr(), 1 + 2**-12, -(1 + 2**-11)) == 0
    assert out.item() == 0
