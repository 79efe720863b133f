from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
from torch import fx

import fx_fuser
from fx_fuser.errors import FuserError
from fx_fuser.report import Fallback, GraphRun, KernelLaunch, LibraryCall
from fx_fuser.report.page import page
from fx_fuser.report.steps import SourceLine
from fx_fuser.report.table import table
from fx_fuser.report.timing import durations_of, with_times

HOSTILE = "*/ \"'><script>alert(1)</script>\nraise SystemExit #\\\n#error \x1b[2J"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def launch(name, **fields):
    usual = {"source": "", "bytes": 1000, "ops": (), "schedules": (), "cuts": ()}
    return KernelLaunch(name=name, scheduler="pointwise", blocks=1, threads=32, **usual | fields)


def test_the_page_holds_everything_and_layers_share_a_card(tmp_path, device):
    def layers(x, w):
        for _ in range(12):
            x = (x * 2).relu() @ w
        return torch.linalg.matrix_exp(x)

    report = fx_fuser.explain(layers, torch.randn(20, 20, device=device), torch.zeros(20, 20, device=device))
    report.html(tmp_path / "report.html")
    parsed, kernel = Page((tmp_path / "report.html").read_text()), report.kernels[0]
    assert len(parsed.all("a")) == 25 and len(parsed.all("path")) == 24 and len(parsed.all("article")) == 3
    assert {row["href"] for row in parsed.all("a")} == {f"#{card['id']}" for card in parsed.all("article")}
    assert not any("src" in attributes or tag in ("link", "script") for tag, attributes in parsed.tags)
    shown = [kernel.source, *kernel.schedules, *kernel.cuts, "x = (x * 2).relu() @ w", report.fallbacks[0].reason]
    for text in (*shown, "runs 12 times"):
        assert text in parsed.text


def test_hostile_text_stays_text_in_every_field():
    def graphs(text):
        lines = (SourceLine(text, 1, text),)
        kernel = launch(text, source=text, ops=(text,), schedules=(text,), cuts=(text,), lines=lines)
        return [GraphRun("forward", (kernel, LibraryCall(op=text), Fallback(op=text, reason=text)), text)]

    hostile, benign = Page(page(HOSTILE, graphs(HOSTILE))), Page(page("name", graphs("name")))
    shapes = [[(tag, *attributes) for tag, attributes in parsed.tags if tag != "i"] for parsed in (hostile, benign)]
    assert shapes[0] == shapes[1] and HOSTILE in hostile.text
    printed = table(graphs(HOSTILE))
    assert printed.count("\n") == table(graphs("name")).count("\n") and "\x1b" not in printed


def test_a_hostile_file_and_function_name_reach_only_the_page(tmp_path, device):
    scope = {}
    exec(compile("def fn(x):\n    return (x * 2).relu()", HOSTILE, "exec"), scope)
    scope["fn"].__name__ = HOSTILE
    report = fx_fuser.explain(scope["fn"], torch.randn(8, 64, device=device))
    (kernel,) = report.kernels
    assert [line.file for line in kernel.lines] == [HOSTILE]
    assert kernel.name.isidentifier() and "script" not in kernel.source
    report.html(tmp_path / "report.html")
    parsed = Page((tmp_path / "report.html").read_text())
    assert not parsed.all("script") and HOSTILE in parsed.text


def test_hostile_metadata_in_a_graph_is_not_run(device):
    gm, x = fx.symbolic_trace(lambda x: (x * 2).relu()), torch.randn(8, 64, device=device)
    for node in gm.graph.nodes:
        node.meta.update(stack_trace=HOSTILE, original_aten=HOSTILE)
    gm.register_buffer(HOSTILE, x.clone())
    fused = fx_fuser.fuse(gm, [x])
    assert "script" not in fused.code
    torch.testing.assert_close(fused(x), (x * 2).relu())


def test_times_are_matched_to_launches_in_order():
    call = [GraphRun("inference", (launch("a"), LibraryCall(op="mm"), launch("a")))]
    durations = [("a", 1), ("gemm", 50), ("a", 10), ("a", 2), ("a", 20), ("a", 9), ("a", 90)]
    (graph,) = with_times([call] * 3, durations, 1000, lambda: 1e6)
    assert [(step.microseconds, step.share_of_floor) for step in graph.steps[::2]] == [(2, 0.5), (20, 0.05)]
    assert "2.0 us" in table([graph]) and "50% of the floor" in page("name", [graph])
    with pytest.raises(FuserError, match="missed a launch of a"):
        with_times([call], [("a", 1)], 1000, lambda: 1e6)


@pytest.mark.parametrize(("flops", "share"), [(10**5, 0.1), (8 * 10**6, 0.8)])
def test_a_matmuls_floor_is_its_arithmetic_where_that_takes_longer_than_its_bytes(flops, share):
    call = [GraphRun("inference", (replace(launch("a"), flops=flops),))]
    (graph,) = with_times([call], [("a", 10)], 1000, lambda: 1e6)
    assert graph.steps[0].share_of_floor == share


def test_profile_times_each_kernel_on_a_gpu_and_says_so_elsewhere(device):
    report = fx_fuser.explain(lambda x: (x * 2).relu(), torch.randn(256, 256, device=device, requires_grad=True))
    if device == "cuda":
        assert report.profile() is report and len(report.kernels) == 2
        assert all(kernel.microseconds > 0 and kernel.share_of_floor > 0 for kernel in report.kernels)
    else:
        with pytest.raises(FuserError, match="times kernels on a GPU"):
            report.profile()


def test_a_kernel_is_not_charged_for_waiting_for_its_predecessor():
    spans = [(8, 15, "early"), (0, 10, "first"), (20, 30, "late"), (22, 24, "on another stream")]
    assert dict(durations_of(spans)) == {"first": 10, "early": 5, "late": 10, "on another stream": 2}
