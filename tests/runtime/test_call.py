import random
import re

import torch

from fx_fuser.runtime.call import call_lines, divisor_fields
from tests.support.compiling import executable_of, program_of, tensor


def test_a_divisors_multiplier_is_exact_up_to_the_largest_index():
    rng = random.Random(0)
    for value in [
        1,
        2,
        3,
        7,
        641,
        2**30,
        2**31 - 1,
        *(rng.randrange(1, 2**31) >> rng.randrange(24) or 1 for _ in range(500)),
    ]:
        _, multiplier, shift = divisor_fields(value)
        last = (2**31 - 1) // value * value
        assert multiplier < 2**32
        for x in (0, value - 1, value, last - 1, last, 2**31 - 1):
            assert ((x * multiplier >> 32) + x) >> shift == x // value


def test_small_temporaries_share_one_allocation_on_a_gpu_and_do_not_overlap():
    program = program_of(lambda x: torch.var_mean(x, 0), tensor(1 << 18, 250, dtype=torch.float32))
    source = "\n".join(call_lines(executable_of(program), 0, True))
    sizes = [b.span * b.dtype.itemsize for b in program.launches[0].bodies[0].part.writes]
    starts = sorted({int(offset) for offset in re.findall(r"pool_start \+ (\d+)", source)})
    ends = [*starts[1:], int(re.search(r"pool = empty\(\((\d+),", source)[1])]
    assert source.count("empty(") == 3 and len(starts) == 3
    assert all(start % 16 == 0 and start + size <= end for start, size, end in zip(starts, sizes, ends, strict=True))
