// Philox4x32-10, the counter-based generator behind eager's random ops.
namespace fxf {

// Words 2 * pair and 2 * pair + 1 of one stream, the first in the low half. Ten rounds give four words, and the
// compiler shares them between calls whose pairs differ only in the last bit.
FXF_DEVICE i64 philox(u64 seed, u64 stream, u64 pair) {
  const u64 counter = pair >> 1;
  u32 a = counter, b = counter >> 32, c = stream, d = stream >> 32;
  u32 low_key = seed, high_key = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64(0xD2511F53u) * a;
    const u64 second = u64(0xCD9E8D57u) * c;
    a = u32(second >> 32) ^ b ^ low_key;
    b = u32(second);
    c = u32(first >> 32) ^ d ^ high_key;
    d = u32(first);
    low_key += 0x9E3779B9u;
    high_key += 0xBB67AE85u;
  }
  return pair & 1 ? u64(d) << 32 | c : u64(b) << 32 | a;
}

// Eager turns a pair of words into normal numbers with the hardware's sine and cosine.
template <class T> FXF_DEVICE T fast_sin(T x) { return sin(x); }
template <class T> FXF_DEVICE T fast_cos(T x) { return cos(x); }

#ifndef FXF_EMULATED
FXF_DEVICE float fast_sin(float x) { return __sinf(x); }
FXF_DEVICE float fast_cos(float x) { return __cosf(x); }
#endif

}  // namespace fxf
