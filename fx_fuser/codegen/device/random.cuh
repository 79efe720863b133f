// Philox4x32-10, the counter-based generator behind eager's random ops.
namespace fxf {

// Half of the 128 bits at one counter of one stream, the earlier word in the low bits. The compiler shares the rounds
// between the halves.
template <int half>
FXF_DEVICE i64 philox(u64 seed, u64 stream, u64 counter) {
  u32 a = counter, b = counter >> 32, c = stream, d = stream >> 32;
  u32 low_key = seed, high_key = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const auto first = hardware::multiply_wide(a, 0xD2511F53u);
    const auto second = hardware::multiply_wide(c, 0xCD9E8D57u);
    a = second.high ^ b ^ low_key;
    b = second.low;
    c = first.high ^ d ^ high_key;
    d = first.low;
    low_key += 0x9E3779B9u;
    high_key += 0xBB67AE85u;
  }
  return half ? u64(d) << 32 | c : u64(b) << 32 | a;
}

// Eager turns words into its distributions with the hardware's approximate functions.
template <class T> FXF_DEVICE T fast_sin(T x) { return sin(x); }
template <class T> FXF_DEVICE T fast_cos(T x) { return cos(x); }
template <class T> FXF_DEVICE T fast_tan(T x) { return tan(x); }
template <class T> FXF_DEVICE T fast_log(T x) { return log(x); }

#ifndef FXF_EMULATED
FXF_DEVICE float fast_sin(float x) { return __sinf(x); }
FXF_DEVICE float fast_cos(float x) { return __cosf(x); }
FXF_DEVICE float fast_tan(float x) { return __tanf(x); }

// The factor is 1, as grids have one axis. It keeps a constant's logarithm from the compiler, which would round it better.
FXF_DEVICE float fast_log(float x) { return __logf(x * gridDim.y); }
#endif

}  // namespace fxf
