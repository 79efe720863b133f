"""Records what eager on a GPU makes of complex edge values, so that the emulator can be held to it where there is none.

python tests/data/record_complex.py tests/data/eager_complex.json
"""

import argparse
import json
from pathlib import Path

import torch

PARTS = (0.0, -0.0, 1.0, -1.0, 2.5, 1e-30, -1e30, torch.inf, -torch.inf, torch.nan)
FUNCTIONS = """
    neg sgn reciprocal exp expm1 exp2 log log2 log10 log1p sqrt rsqrt sigmoid square
    sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh
"""


def edges(device):
    parts = torch.tensor(PARTS, device=device)
    return torch.view_as_complex(torch.cartesian_prod(parts, parts))


def results(z):
    """Each case's pairs, by name."""
    cases = {name: getattr(torch, name)(z) for name in FUNCTIONS.split()}
    for name in ("add", "sub", "mul", "div", "pow"):
        cases |= {f"{name} {shift}": getattr(torch, name)(z, z.roll(shift)) for shift in (0, 32)}
    cases |= {"plus 1": z + 1, "times 2": z * 2, "over 2j": z / 2j, "cube": z**3, "polar": torch.polar(z.real, z.imag)}
    cases["abs and angle"] = torch.complex(z.abs(), z.angle())
    return {name: torch.view_as_real(result) for name, result in cases.items()}


def record():
    found = results(edges("cuda"))
    cases = {name: " ".join(f"{x:.8g}" for x in pairs.flatten().tolist()) for name, pairs in found.items()}
    return {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "cases": cases}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.parse_args().output.write_text(json.dumps(record(), indent=1) + "\n")
