"""Time the definitions in scripts written for nvFuser, on one GPU.

    python definitions.py first.py second.py --json results.json

Each script runs unchanged against the stand-ins, and the last `execute` that it makes is then timed as in
yardstick.py. The floor is the least traffic (inputs read once, outputs written once) at the measured copy bandwidth.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from yardstick import copy_bytes_per_us, gpu_us, kernel_count, tensors

from fx_fuser import FusionDefinition
from fx_fuser.definition.scripts import run_script

HOST_CALLS = 100  # few enough to be queued without waiting for the GPU


def last_call(script: Path) -> tuple[FusionDefinition, list[Any]]:
    with mock.patch.object(FusionDefinition, "execute", autospec=True, side_effect=FusionDefinition.execute) as spy:
        run_script(script)
    if not spy.called:
        raise ValueError("it executes no definition")
    definition, *inputs = spy.call_args.args
    return definition, list(inputs[0] if inputs else spy.call_args.kwargs["inputs"])


def distinct_bytes(tensor: torch.Tensor) -> int:
    """An expanded axis costs nothing to read."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].nbytes


def host_us(definition: FusionDefinition, inputs: list[Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(HOST_CALLS):
        definition.execute(inputs)
    return (time.perf_counter() - start) / HOST_CALLS * 1e6


def measure(script: Path, bandwidth: float) -> dict[str, Any]:
    definition, inputs = last_call(script)
    step = partial(definition.execute, inputs)
    floor = sum(map(distinct_bytes, tensors([inputs, step()]))) / bandwidth
    return {
        "floor_us": floor,
        "us": gpu_us(step),
        "kernels": kernel_count(step),
        "host_us": host_us(definition, inputs),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="+", type=Path)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("timing needs a GPU")
    os.environ["FX_FUSER_STRICT"] = "1"

    bandwidth = copy_bytes_per_us()
    rows: dict[str, dict[str, Any]] = {}
    for script in options.scripts:
        try:
            rows[script.stem] = measure(script, bandwidth)
        except Exception as error:  # one failure must not cost the rest of the table
            rows[script.stem] = {"failed": f"{type(error).__name__}: {error}"[:300]}
        torch.cuda.empty_cache()

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy {bandwidth / 1e6:.2f} TB/s")
    print(f"{'':30}{'floor':>10}{'GPU':>10}{'of floor':>10}{'launches':>10}{'host':>10}")
    for name, row in rows.items():
        if "failed" in row:
            print(f"{name:30}{row['failed']}")
        else:
            times = f"{row['floor_us']:8.1f}us{row['us']:8.1f}us{row['floor_us'] / row['us']:10.0%}"
            print(f"{name:30}{times}{row['kernels']:10}{row['host_us']:8.1f}us")
    if options.json:
        options.json.write_text(json.dumps({"device": torch.cuda.get_device_name(), "rows": rows}, indent=1))
    return any("failed" in row for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
