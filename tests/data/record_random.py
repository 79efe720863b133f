"""Records eager's random numbers on a GPU, so that the emulator can be held to them where there is none.

python tests/data/record_random.py tests/data/eager_random.json
"""

import argparse
import hashlib
import json
from pathlib import Path

import torch
from torch.nn.functional import dropout

SEED = 0xF00D_1234_5678_9ABC
OFFSET = (2**32 - 1) * 4  # the counter carries into its second word at once
PREFIX = 16
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def ramp(shape, dtype):
    """The same values in (0, 1) on every device."""
    return ((torch.arange(torch.Size(shape).numel()) % 61 + 1) / 64).reshape(shape).to(dtype)


def drop(x):
    return dropout(x, 0.3)


# A function, and the shape and dtype of its argument. Past 270,336 vectors, an H100's threads take a second turn.
CASES = {
    "dropout by 8": (drop, (1100, 2048), BF16),
    "dropout by 4 halves": (drop, (1100, 1001), F16),
    "dropout by 4": (drop, (1100, 1024), F32),
    "dropout by 2": (drop, (1202, 1001), F32),
    "dropout by 2 doubles": (drop, (600, 1000), F64),
    "dropout by 1": (drop, (1101, 1001), BF16),
    "dropout transposed": (lambda x: drop(x.t()), (40, 24), BF16),
    "dropout transposed by 1": (lambda x: drop(x.t()), (41, 23), F32),
    "dropout with gaps": (lambda x: drop(x.t()[::2]), (40, 24), F32),
    "dropout twice": (lambda x: drop(drop(x)), (33, 64), BF16),
    "rand": (torch.rand_like, (1100, 1001), F32),
    "rand narrow": (torch.rand_like, (100, 100), BF16),
    "rand transposed": (lambda x: torch.rand_like(x.t()), (41, 24), F16),
    "uniform": (lambda x: torch.empty_like(x).uniform_(-0.3, 1.7), (50, 100), F32),
    "uniform narrow": (lambda x: torch.empty_like(x).uniform_(-0.3, 1.7), (50, 100), BF16),
    "bernoulli": (lambda x: torch.empty_like(x).bernoulli_(0.3), (300, 1001), BF16),
    "bernoulli each": (torch.bernoulli, (51, 101), F32),
    "normal": (lambda x: torch.empty_like(x).normal_(0.5, 2.0), (1100, 1001), F32),
    "normal around a tensor": (lambda x: torch.normal(x.t(), 0.5), (41, 24), F32),
    "normal complex": (lambda x: torch.view_as_real(torch.randn_like(x.t().cfloat())), (41, 24), F32),
    "rand complex": (lambda x: torch.view_as_real(torch.rand_like(x.cfloat())), (300, 1001), F32),
    "exponential": (lambda x: torch.empty_like(x).exponential_(0.3), (1100, 1001), F32),
    "exponential narrow": (lambda x: torch.empty_like(x.t()).exponential_(), (4, 50), BF16),
    "cauchy": (lambda x: torch.empty_like(x).cauchy_(0.5, 0.3), (300, 1001), F32),
    "geometric": (lambda x: torch.empty_like(x, dtype=torch.int64).geometric_(0.2), (300, 1001), F32),
    "log_normal": (lambda x: torch.empty_like(x).log_normal_(0.1, 0.5), (300, 1001), F32),
    "randint": (lambda x: torch.randint(-7, 1000, x.shape, device=x.device), (1100, 1001), F32),
    "randint of floats": (lambda x: torch.randint_like(x.t(), 200), (41, 24), BF16),
    "randint of two words": (lambda x: torch.randint(2**28, x.shape, device=x.device), (600, 1001), F32),
    "randint of 63 bits": (lambda x: torch.randint(-5, 2**63 - 9, x.shape, device=x.device), (41, 24), F32),
    "multinomial": (lambda x: torch.multinomial(x, 1), (40, 500), F32),
    "multinomial narrow": (lambda x: torch.multinomial(x.t(), 1, replacement=True), (50, 40), BF16),
    "multinomial of several": (lambda x: torch.multinomial(x, 5), (40, 100), F32),
}
# These go through the hardware's sine, tangent or logarithm, whose last bits the emulator does not have.
APPROXIMATE = ("normal", "exponential", "cauchy", "geometric", "log_normal")


def digest(result):
    return hashlib.sha256(result.cpu().contiguous().view(torch.uint8).numpy().tobytes()).hexdigest()[:32]


def samples(result):
    """A few values from all over the tensor, for results that are approximate."""
    return result.flatten()[:: max(1, result.numel() // PREFIX)].tolist()


def record():
    card = torch.cuda.get_device_properties(0)
    generator, cases = torch.cuda.default_generators[0], {}
    for name, (function, shape, dtype) in CASES.items():
        generator.manual_seed(SEED)
        generator.set_offset(OFFSET)
        result = function(ramp(shape, dtype).cuda())
        cases[name] = {"words": generator.get_offset() - OFFSET, "digest": digest(result), "samples": samples(result)}
    return {
        "card": card.name,
        "sm_count": card.multi_processor_count,
        "threads_per_sm": card.max_threads_per_multi_processor,
        "torch": torch.__version__,
        "cases": cases,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.parse_args().output.write_text(json.dumps(record(), indent=1) + "\n")
