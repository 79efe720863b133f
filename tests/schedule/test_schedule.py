"""A schedule is its numbers and its flags, and nothing else."""

import re
from dataclasses import replace

import pytest

from fx_fuser.compile.fusion import compile_fusion
from fx_fuser.ir.facts import Facts
from fx_fuser.schedule import default_schedule
from fx_fuser.target import Target
from tests.support import programs
from tests.support.compiling import program_of, tensor


def cat_and_sums(a, b):
    return a.sum(-1), programs.cat_and_pad(b, b)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (programs.layer_norm, [(4096, 768), (768,), (768,)]),
        (programs.softmax, [(64, 131072)]),
        (programs.norm_backward, [(8192, 4096), (8192, 4096), (8192, 1)]),
        (cat_and_sums, [(8192, 1024), (8192, 512)]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_schedulers_label_changes_only_a_comment(fn, shapes):
    fusion = program_of(fn, *(tensor(*shape) for shape in shapes)).fusion

    def launches(choose):
        """A kernel's name ends with a digest of its text, comments included."""
        found = compile_fusion(fusion, Target(), Facts(), choose=choose).launches
        texts = (re.sub(r"(?<=// Schedule: )\w+|(?<=_)[0-9a-f]{12}\b", "", x.kernel.source) for x in found)
        return [(replace(x.kernel, name="", source=text), x.blocks) for x, text in zip(found, texts, strict=True)]

    usual = launches(default_schedule)
    for label in ("by_hand", "pointwise", "normalization"):
        assert launches(lambda problem, label=label: replace(default_schedule(problem), scheduler=label)) == usual
