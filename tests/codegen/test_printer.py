"""Each kind of statement as CUDA."""

import pytest

from fx_fuser.codegen import statements as st
from fx_fuser.codegen.printer import format_statements
from fx_fuser.codegen.statements import Code

CLEAR = st.Assign(Code("x[u]"), Code("0"))


@pytest.mark.parametrize(
    ("statement", "lines"),
    [
        (st.Let("int", "row", Code("block")), ["const int row = block;"]),
        (st.Declare("float", "x", (4, 8)), ["float x[4][8];"]),
        (st.Declare("int", "n", value=Code("0")), ["int n = 0;"]),
        (st.SharedArray("float", "slots", 32, offset=16), ["auto* slots = shared_memory<float>(16);"]),
        (st.Call(Code("store(p, x)"), when=Code("inside")), ["if (inside) store(p, x);"]),
        (st.Publish("slots", st.Call(Code("publish(slots)"))), ["publish(slots);"]),
        (st.Collect("slots", "block", CLEAR), ["x[u] = 0;"]),
        (st.Barrier("cluster", "peers still read"), ["sync_cluster();  // peers still read"]),
        (st.If(Code("inside"), (CLEAR,)), ["if (inside) x[u] = 0;"]),
        (st.If(Code("inside"), (CLEAR, CLEAR)), ["if (inside) {", "  x[u] = 0;", "  x[u] = 0;", "}"]),
        (st.Scope((CLEAR,)), ["{", "  x[u] = 0;", "}"]),
        (
            st.For("int", "u", Code("0"), Code("u < 4"), unrolled=True, body=(CLEAR,)),
            ["#pragma unroll", "for (int u = 0; u < 4; ++u) x[u] = 0;"],
        ),
        (
            st.For("i64", "at", Code("thread"), Code("at < n"), unrolled=False, stride=128, body=(CLEAR,)),
            ["#pragma unroll 1", "for (i64 at = thread; at < n; at += 128) x[u] = 0;"],
        ),
    ],
)
def test_a_statement_is_printed_as_in_a_functions_body(statement, lines):
    assert format_statements([statement]).splitlines() == [f"  {line}" for line in lines]


def test_a_comment_starts_a_paragraph():
    assert format_statements([CLEAR, st.Comment("Pass 2"), CLEAR]) == "  x[u] = 0;\n\n  // Pass 2\n  x[u] = 0;"


def test_a_body_too_long_to_share_its_line_gets_braces():
    call = f"f({'x' * 100})"
    assert format_statements([st.If(Code("inside"), (st.Call(Code(call)),))]) == f"  if (inside) {{\n    {call};\n  }}"
