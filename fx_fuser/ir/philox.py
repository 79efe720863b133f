"""Philox4x32-10 on ATen, as the reference for codegen/device/random.cuh."""

from torch import Tensor, where

_WORD = 0xFFFFFFFF


def philox(seed: Tensor, stream: Tensor, pair: Tensor) -> Tensor:
    """Words `2 * pair` and `2 * pair + 1` of a stream, as the low and high halves of an int64."""
    counter = (pair.long() >> 1) & (2**63 - 1)
    (a, b), (c, d), (low_key, high_key) = _halves(counter), _halves(stream.long()), _halves(seed.long())
    for _ in range(10):
        (first_low, first_high), (second_low, second_high) = _halves(a * 0xD2511F53), _halves(c * 0xCD9E8D57)
        a, b, c, d = second_high ^ b ^ low_key, second_low, first_high ^ d ^ high_key, first_low
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return where(pair & 1 == 1, d << 32 | c, b << 32 | a)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _WORD, (x >> 32) & _WORD
