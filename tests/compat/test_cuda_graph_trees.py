"""What can be asked of torch's CUDA graph trees without a GPU."""

from concurrent.futures import ThreadPoolExecutor

from fx_fuser.compat import cuda_graph_trees as trees


def test_a_thread_that_has_recorded_nothing_finds_no_root():
    assert trees.Root.just_run(list, 0) is None  # the first thread to ask gets torch's state
    with ThreadPoolExecutor(1) as other:
        assert other.submit(trees.Root.just_run, list, 0).result() is None
