"""The passes over statements."""

from fx_fuser.codegen import statements as st
from fx_fuser.codegen.statements import Code, code, variable
from fx_fuser.codegen.tidy import with_barriers, with_cluster_exit, with_shared_offsets, without_dead_code

A, B = st.Let("int", "a", Code("1")), st.Let("int", "b", code("{} + 1", variable("a")))
PUBLISH = st.Publish("slots", st.Call(Code("publish(sum, slots)")))


def use(name):
    return st.Call(code("use({})", variable(name)))


def collect(reach, array="slots"):
    return st.Collect(array, reach, st.Assign(variable("sum"), Code(f"collect({array})")))


def loop(*body):
    return st.For("int", "u", Code("0"), Code("u < 4"), unrolled=True, body=body)


def test_a_constant_stays_only_if_something_that_stays_reads_it():
    assert without_dead_code([A, B, use("b")]) == (A, B, use("b"))
    assert without_dead_code([A, B, use("a")]) == (A, use("a"))
    assert without_dead_code([A, B]) == ()


def test_a_constant_with_effects_stays_and_keeps_its_operands():
    check = st.Let("i64", "index", code("checked_index({}, 8)", variable("a")), has_effects=True)
    assert without_dead_code([A, check]) == (A, check)


def test_a_read_inside_a_loop_keeps_the_nearest_constant_of_that_name():
    assert without_dead_code([A, loop(B, use("a"))]) == (A, loop(use("a")))
    assert without_dead_code([A, loop(A, use("a"))]) == (loop(A, use("a")),)


def test_a_barrier_goes_between_a_publish_and_its_collect():
    assert with_barriers([PUBLISH, A, collect("block")]) == (PUBLISH, A, st.Barrier("block"), collect("block"))


def test_a_barrier_goes_in_the_innermost_block_that_holds_both():
    barrier, read = st.Barrier("block"), collect("block")
    assert with_barriers([loop(PUBLISH), loop(read)]) == (loop(PUBLISH), barrier, loop(read))
    assert with_barriers([loop(PUBLISH, read)]) == (loop(PUBLISH, barrier, read),)


def test_arrays_that_are_published_together_share_one_barrier():
    writes = PUBLISH, st.Publish("more", st.Call(Code("publish(top, more)")))
    reads = collect("block"), collect("block", "more")
    assert with_barriers([*writes, *reads]) == (*writes, st.Barrier("block"), *reads)


def test_a_cluster_also_waits_after_its_blocks_have_read_each_other():
    _, before, *_, last = with_cluster_exit(with_barriers([PUBLISH, collect("cluster"), use("sum")]))
    assert (before, last) == (st.Barrier("cluster"), st.Call(Code("meet_cluster()")))
    assert with_cluster_exit([PUBLISH, collect("block")]) == (PUBLISH, collect("block"))


def test_a_statement_that_collects_and_publishes_has_a_barrier_on_both_sides():
    add_up, read = st.Publish("totals", collect("cluster")), collect("block", "totals")
    assert with_barriers([PUBLISH, add_up, read]) == (PUBLISH, st.Barrier("cluster"), add_up, st.Barrier("block"), read)


def test_shared_arrays_follow_each_other_at_multiples_of_16_bytes():
    arrays, size = with_shared_offsets([st.SharedArray("float", f"s{size}", size) for size in (4, 32, 20)])
    assert ([array.offset for array in arrays], size) == ([0, 16, 48], 80)
