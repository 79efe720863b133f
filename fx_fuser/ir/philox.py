"""Philox4x32-10 on ATen, as the reference for codegen/device/random.cuh."""

from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(seed: Tensor, stream: Tensor, counter: Tensor, half: int) -> Tensor:
    """Two of the four words at one counter of one stream, the earlier in the low bits of an int64."""
    (a, b), (c, d), (low_key, high_key) = (_words(x.long()) for x in (counter, stream, seed))
    for _ in range(10):
        (first_low, first_high), (second_low, second_high) = _words(a * 0xD2511F53), _words(c * 0xCD9E8D57)
        a, b, c, d = second_high ^ b ^ low_key, second_low, first_high ^ d ^ high_key, first_low
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return d << 32 | c if half else b << 32 | a


def _words(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _WORD, (x >> 32) & _WORD
