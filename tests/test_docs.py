"""The pages about the code show what it prints, and name files that exist. `EXPECTTEST_ACCEPT=1` updates them."""

import re
from pathlib import Path

import expecttest
import pytest
import torch

from fx_fuser.ir.tensor.printer import format_fusion
from fx_fuser.runtime.printer import format_executable
from tests.support.compiling import executable_of, program_of, tensor

ROOT = Path(__file__).parents[1]
PRINTED = re.compile(r"(<!-- printed: (\w+) -->\n```\w*\n).*?^```$", re.DOTALL | re.MULTILINE)


def test_the_architecture_page_shows_what_each_stage_prints_for_its_example():
    page = ROOT / "docs/architecture.md"
    text, scope = page.read_text(), {"torch": torch}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], scope)
    program = program_of(scope["rms_norm"], tensor(8192, 4096), tensor(4096))
    (launch,) = program.launches
    outputs = {
        "ir": format_fusion(program.fusion),
        "plan": program.plan,
        "schedule": launch.bodies[0].schedule,
        "cuda": launch.kernel.source.rstrip(),
        "executable": format_executable(executable_of(program)),
    }
    assert [stage for _, stage in PRINTED.findall(text)] == list(outputs)
    current = PRINTED.sub(lambda block: f"{block[1]}{outputs[block[2]]}\n```", text)
    if expecttest.ACCEPT:
        page.write_text(current)
    assert page.read_text() == current


@pytest.mark.parametrize("page", ["architecture.md", "extending.md", "matmuls.md"])
def test_every_path_on_a_page_exists(page):
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", (ROOT / "docs" / page).read_text())
    assert paths and not [path for path in paths if not ((ROOT / path).exists() or (ROOT / "fx_fuser" / path).exists())]
