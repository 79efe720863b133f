"""Each bug is planted in a kernel that otherwise runs clean, and must be caught."""

import re

import pytest
import torch

from fx_fuser.emulator import EmulatorError

# The text between [[ and ]] is what the kernel needs; what follows a | takes its place in the broken one.
CHOICE = re.compile(r"\[\[(.*?)(?:\|(.*?))?\]\]")

BUGS = {
    "read past the end": ("load_one(x + t [[|+ 1]]);", "thread 63: out-of-bounds read of 4 bytes at offset 256"),
    "read before the start": ("load_one(x + t [[|- 1]]);", "thread 0: out-of-bounds read of 4 bytes at offset -4"),
    "inactive thread": ("load<4>(x + 4 * t [[, t < 16]]);", "thread 16: out-of-bounds read of 16 bytes"),
    "write past the end": ("store_one(y + b * 64 + t [[|+ 1]], 0);", "block 3, thread 63: out-of-bounds write"),
    "atomic past the end": ("atomic_max(counter [[|+ 1]], t);", "out-of-bounds atomic update"),
    "copy past the end": ("copy_async<1>((Pack<float, 1>*)s + t, x + t [[|+ 1]]);", "out-of-bounds read"),
    "misaligned read": ("load<4, [[2|4]]>(x + 2);", "misaligned read of 16 bytes"),
    "misaligned write": ("store<[[1|2]]>(y + 1, load<2>(x));", "misaligned write of 8 bytes"),
    "write to an input": ("store_one([[y|x]] + t, 0);", "write of 4 bytes at offset 0 of a read-only tensor"),
    "atomic on an input": ("atomic_add([[counter|x]], 1);", "read-only tensor"),
    "unwritten read": ("[[store_one(y + t, 0);]] load_one(y + t);", "read of unwritten memory"),
    "unwritten atomic": ("[[store_one(y + t, 0);]] atomic_add(y + t, 1);", "atomic update of unwritten memory"),
    "shared past the end": ("store_shared(s + t [[|+ 1]], 0.0f);", "out-of-bounds write .* of shared memory"),
    "shared before the start": ("load_shared(s [[|- 1]]);", "out-of-bounds read .* of shared memory"),
    "misaligned shared": ("load_shared(shared_memory<Pack<float, 4>>([[16|8]]));", "misaligned read .* of shared"),
    "no such peer": ("sync_cluster(); load_from_peer(s, [[1|2]]); sync_cluster();", "out-of-bounds rank 2"),
    "read after write": (
        "store_shared(s + t, 0.0f); [[sync_block();]] load_shared(s + t / 2);",
        "missing sync_block: read",
    ),
    "read that runs before the write": (
        "store_shared(s + t, 0.0f); [[sync_block();]] load_shared(s + 63);",
        "thread 63: missing sync_block: wrote",
    ),
    "write after read": (
        "load_shared(s); [[sync_block();]] if (t == 63) store_shared(s, 0.0f);",
        "missing sync_block: wrote",
    ),
    "a shuffle is no barrier": (
        "store_shared(s + t, 0.0f); [[sync_block();|shuffle(t, 0);]] load_shared(s + (t ^ 1));",
        "missing sync_block",
    ),
    "global memory within a block": (
        "store_one(y + b * 64 + t, 0); [[sync_block();]] load_one(y + b * 64);",
        "missing sync_block: read global",
    ),
    "copy in flight": (
        "copy_async<1>((Pack<float, 1>*)s + t, x + t); [[wait_for_copies();]] sync_block(); load_shared(s);",
        "missing wait_for_copies",
    ),
    "group of copies in flight": (
        "copy_async<1>((Pack<float, 1>*)s + t, x + t); commit_copies(); [[wait_for_copy_groups<0>();]]"
        "load_shared(s + t);",
        "missing wait_for_copies",
    ),
    "newest group of copies left pending": (
        "copy_async<1>((Pack<float, 1>*)s + t, x + t); commit_copies(); [[commit_copies();]]"
        "wait_for_copy_groups<1>(); load_shared(s + t);",
        "missing wait_for_copies",
    ),
    "barrier before the wait": (
        "copy_async<1>((Pack<float, 1>*)s + t, x + t); sync_block(); wait_for_copies(); [[sync_block();]]"
        "load_shared(s + (t ^ 1));",
        "missing (sync_block|wait_for_copies)",
    ),
    "peer has not started": (
        "[[sync_cluster();]] load_from_peer(s, 1); sync_cluster();",
        "missing sync_cluster: read from block 1 before any barrier",
    ),
    "peer read after write": (
        "sync_cluster(); store_shared(s + t, 0.0f); [[sync_cluster();]] load_from_peer(s + t, 0); sync_cluster();",
        "missing sync_cluster: read shared",
    ),
    "write after peer read": (
        "sync_cluster(); load_from_peer(s + t, 1); [[sync_cluster();]] store_shared(s + t, 0.0f); sync_cluster();",
        "missing sync_cluster: wrote",
    ),
    "exit while a peer reads": (
        "sync_cluster(); load_from_peer(s, 1); [[sync_cluster();]]",
        "block 1, thread 0: missing sync_cluster: the block may exit while block 0",
    ),
    "global memory within a cluster": (
        "store_one(y + b * 64 + t, 0); [[sync_cluster();]] if (b % 2) load_one(y + (b - 1) * 64);",
        "missing sync_cluster: read global memory that block 0",
    ),
    "global memory of another cluster": (
        "store_one(y + b * 64 + t, 0); sync_cluster(); load_one(y + [[b * 64|0]]);",
        "block 2, .*: race between blocks: read global memory that block 0 wrote",
    ),
    "exit before a barrier": ("[[|if (t == 5) return;]] sync_block();", "divergent .* thread 5 has exited"),
    "exit before a shuffle": ("if (t [[>= 32|== 33]]) return; shuffle_xor(t, 1);", "divergent .* 33 has exited"),
    "exit before a cluster barrier": ("if (b [[>= 2|== 1]]) return; sync_cluster();", "divergent .* block 1"),
    "different barriers": ("if ([[b|t]] % 2) sync_block();\nelse sync_block();", "divergent .* line 3.* line 4"),
    "different shuffles": ("if (t < [[32|16]]) shuffle(t, 0);\nelse shuffle(t, 1);", "divergent"),
    "shuffle against barrier": ("if (t < [[32|16]]) shuffle(t, 0); sync_block();", "divergent .* shuffle.* sync_block"),
}


@pytest.fixture
def try_body(make_kernel, launch, memory):
    def try_body(body, threads=64, reuses_output=False):
        body = "float* s = shared_memory<float>(0); " + body
        kernel = make_kernel("float* x, float* y, int* counter", body, threads, shared_bytes=256, cluster=2)
        x, counter = torch.ones(64), torch.zeros(1, dtype=torch.int32)
        memory.admit(x)
        memory.admit(counter, writable=True)
        if reuses_output:
            y = torch.zeros(256)
            memory.admit(y, writable=True)
        else:
            y = memory.empty_strided([256], [1], torch.float32)
        launch(kernel, 4, x, y, counter)
        return y

    return try_body


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug(bug, try_body):
    body, cause = BUGS[bug]
    try_body(CHOICE.sub(r"\1", body))
    with pytest.raises(EmulatorError, match=cause) as caught:
        try_body(CHOICE.sub(r"\2", body))
    assert re.match(r"kernel probe_\w+, block \d+, thread \d+: ", str(caught.value))


def test_shuffle_in_a_partial_warp(try_body):
    with pytest.raises(EmulatorError, match="warp of 16 lanes"):
        try_body("shuffle(t, 0);", threads=48)


def test_reading_what_another_block_overwrites_in_place_is_allowed(try_body):
    y = try_body("load_one(y); store_one(y + b * 64 + t, load_one(y + b * 64 + t) + 1);", reuses_output=True)
    assert torch.equal(y, torch.ones(256))


def test_two_threads_may_store_to_one_address(try_body):
    assert try_body("store_shared(s, 7.0f); sync_block(); store_one(y, load_shared(s));")[0] == 7


def test_failed_assertion_stops_the_launch(make_kernel, launch, memory):
    body = 'sync_block(); device_assert(b != 1 || t != 3, "index 100%s too big"); sync_block(); store_one(y + b, 1);'
    y = torch.zeros(3)
    memory.admit(y, writable=True)
    with pytest.raises(IndexError, match="block 1, thread 3: index 100%s too big") as caught:
        launch(make_kernel("float* y", body), 3, y)
    assert isinstance(caught.value, RuntimeError)
    assert y.tolist() == [1, 0, 0]


def test_unwritten_output(try_body, memory):
    y = try_body("if (t % 2 == 0 || b < 3) store_one(y + b * 64 + t, 0);")
    memory.require_written(y[::2])
    memory.require_written(y[:192])
    with pytest.raises(EmulatorError, match=r"32 of the 256 elements .* first at \[3, 1\]"):
        memory.require_written(y.view(4, 64))
    assert y[193].isnan()


def test_admitting_a_view_of_an_allocation_keeps_it_tracked(make_kernel, launch, memory):
    y = memory.empty_strided([8], [1], torch.float32)
    memory.admit(y[4:])
    with pytest.raises(EmulatorError, match="unwritten"):
        launch(make_kernel("float* y", "load_one(y);"), 1, y[4:])
