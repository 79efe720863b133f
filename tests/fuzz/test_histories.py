import pytest
import torch

from fx_fuser.compat import tracing
from fx_fuser.frontend import cache_key
from tests.fuzz import histories


@pytest.fixture(autouse=True)
def own_graphs(empty_graph_cache):
    """A planted hole must leave no entry behind."""


def test_a_few_histories_agree_with_eager():
    failures, tally = histories.run(seed=0, numbers=range(15))
    assert not failures, failures[0]
    assert tally["graphs found before tracing"]


def forget_the_default_dtype(monkeypatch):
    settings = tracing.global_settings
    monkeypatch.setattr(tracing, "global_settings", lambda: settings() | {"default dtype": None})


def trust_custom_ops(monkeypatch):
    monkeypatch.setattr(cache_key, "is_built_in", lambda op: True)


def ignore_guards_on_floats(monkeypatch):
    monkeypatch.setattr(tracing, "guards_on", lambda symbols, shape_env: [])


@pytest.mark.parametrize(
    ("plant", "program"),
    [
        (forget_the_default_dtype, histories.with_ones),
        (trust_custom_ops, histories.custom),
        pytest.param(
            ignore_guards_on_floats,
            histories.optimizer_step,
            marks=pytest.mark.skipif(
                not torch.__version__.startswith("2.13"), reason="others put the float in the graph"
            ),
        ),
    ],
)
def test_a_hole_in_the_key_is_found(plant, program, monkeypatch):
    plant(monkeypatch)
    failures, _ = histories.run(seed=0, numbers=range(60), programs=[program], most_failures=1)
    assert failures and ("AssertionError" in failures[0] or "WrongFakeError" in failures[0])
