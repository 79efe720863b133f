// Matmuls: the reducer that multiplies, and its form on tensor cores. schedule/fragments.py has the layouts.
namespace fxf {

template <class T>
struct Dot {
  T value = 0;
  FXF_DEVICE void add(T a, T b) { value = fma(a, b, value); }
  FXF_DEVICE void merge(Dot other) { value += other.value; }
};

// Some bits of a word, from `shift` on. The shift must be a constant once loops are unrolled.
struct Field {
  u32 word;
  int shift;
};

template <class T>
FXF_DEVICE Field field(T value, int shift) {
  return {static_cast<u32>(value >> shift), 0};
}

// The same for an element that is still in its pack, which takes no instruction.
template <class T, int N>
FXF_DEVICE Field field(const Pack<T, N>& pack, int i, int shift) {
  return {pack.words[i * sizeof(T) / 4], static_cast<int>(i * sizeof(T) % 4 * 8) + shift};
}

namespace element {

// Two integers of WIDTH bits as a pair of T, each plus BIAS. One of eight bits has no bias.
template <class T, int WIDTH, bool SIGNED, int BIAS>
FXF_DEVICE u32 from_fields(Field low, Field high) {
  using H = Halves<T>;
  // The power of two whose last place is worth 1: 128 or 1024. Adding a small integer to its bits adds to its value.
  constexpr u32 BOTH = H::BOTH, ANCHOR = (H::is_bf16 ? 0x4300 : 0x6400) * BOTH;
  // Fields of one word that start alike within their bytes share the shift.
  const u32 bytes = hardware::pick_bytes(low.word >> low.shift % 8, high.word >> high.shift % 8,
                                         low.shift / 8 * 0x11 + (4 + high.shift / 8) * 0x1100);
  constexpr u32 SIGN = SIGNED << (WIDTH - 1);  // flipping it adds as much
  if constexpr (WIDTH < 8 || !H::is_bf16) {
    const u32 raised = hardware::mask_and_flip(bytes, ((1 << WIDTH) - 1) * BOTH, ANCHOR | SIGN * BOTH);
    return H::sub(raised, ANCHOR + (SIGN - BIAS) * BOTH);
  } else {
    // A bf16 has room for only seven bits. The eighth, put in the anchor's exponent, doubles it from 128 to 256.
    const u32 seven = hardware::mask_and_flip(bytes, 127 * BOTH, ANCHOR);
    const u32 eighth = hardware::mask_and_flip(bytes, 128 * BOTH, ANCHOR);
    return SIGNED ? H::sub(seven, eighth) : H::add(seven, H::sub(eighth, ANCHOR + 128 * BOTH));
  }
}

}  // namespace element

// A lane's operands as a tensor core takes them: for each of N points, WORDS pairs of points along k.
template <class T, int N, int WORDS>
struct Pairs {
  u32 words[N][WORDS];

  template <class Op>
  FXF_DEVICE Pairs with(const Pairs& other, Op op) const {
    Pairs result;
#pragma unroll
    for (int i = 0; i < N * WORDS; ++i) {
      result.words[i / WORDS][i % WORDS] = op(words[i / WORDS][i % WORDS], other.words[i / WORDS][i % WORDS]);
    }
    return result;
  }

  using Halves = element::Halves<T>;
  FXF_DEVICE Pairs operator+(const Pairs& b) const { return with(b, [](u32 x, u32 y) { return Halves::add(x, y); }); }
  FXF_DEVICE Pairs operator-(const Pairs& b) const { return with(b, [](u32 x, u32 y) { return Halves::sub(x, y); }); }
  FXF_DEVICE Pairs operator*(const Pairs& b) const { return with(b, [](u32 x, u32 y) { return Halves::mul(x, y); }); }
};

// Values as pairs of T, padded with zeros to whole instructions. They are Ts, floats to round, or fields of integers.
template <class T, int WIDTH = 0, bool SIGNED = false, int BIAS = 0, class Given, int N, int K>
FXF_DEVICE Pairs<T, N, (K + 3) / 4 * 2> pairs(const Given (&xs)[N][K]) {
  Pairs<T, N, (K + 3) / 4 * 2> result;
#pragma unroll
  for (int n = 0; n < N; ++n) {
#pragma unroll
    for (int k = 0; k < (K + 3) / 4 * 4; k += 2) {
      const Given low = k < K ? xs[n][k] : Given{}, high = k + 1 < K ? xs[n][k + 1] : Given{};
      u32& pair = result.words[n][k / 2];
      if constexpr (element::same<Given, float>) pair = element::round_pair<T>(low, high);
      else if constexpr (element::same<Given, Field>) pair = element::from_fields<T, WIDTH, SIGNED, BIAS>(low, high);
      else pair = low.bits | static_cast<u32>(high.bits) << 16;
    }
  }
  return result;
}

// Adds a warp's products to `sums`. Each lane gives the same points along k of its N weights and its M rows.
//
// Any two of a lane's weights can be the upper and the lower half of the instruction's A operand. So the lanes give
// what they happen to hold, and nothing has to move between them first.
template <class T, int N, int M, int WORDS>
FXF_DEVICE void multiply(Dot<float> (&sums)[N * M * 2], const Pairs<T, N, WORDS>& weights, const Pairs<T, M, WORDS>& rows) {
#pragma unroll
  for (int k = 0; k < WORDS; k += 2) {
#pragma unroll
    for (int upper = 0; upper < N; upper += 2) {
      const int lower = upper + 1 < N ? upper + 1 : upper;
      const u32 a[4] = {weights.words[upper][k], weights.words[lower][k], weights.words[upper][k + 1],
                        weights.words[lower][k + 1]};
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const u32 b[2] = {rows.words[m][k], rows.words[m][k + 1]};
        Dot<float>* const above = sums + (upper * M + m) * 2;
        Dot<float>* const below = sums + (lower * M + m) * 2;
        float d[4] = {above[0].value, above[1].value, below[0].value, below[1].value};
        hardware::mma_m16n8k16<element::same<T, bf16>>(d, a, b);
        above[0].value = d[0], above[1].value = d[1];
        below[0].value = d[2], below[1].value = d[3];
      }
    }
  }
}

}  // namespace fxf
