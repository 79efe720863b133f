// Arithmetic on 16-bit floats as they lie in a pack, two to an instruction and with no conversion. Each result has the
// bits of the float32 op, rounded.
namespace fxf {

namespace element {

// The arithmetic of two bf16 or two f16 in one register.
template <class T>
struct Halves {
  static constexpr bool is_bf16 = same<T, bf16>;
  static constexpr u32 BOTH = 0x10001, MINUS = 0x8000 * BOTH, ONE = (is_bf16 ? 0x3f80 : 0x3c00) * BOTH;

  static FXF_DEVICE u32 fma(u32 a, u32 b, u32 c) {
    if constexpr (is_bf16) return hardware::fma_bf16x2(a, b, c);
    else return hardware::fma_f16x2(a, b, c);
  }
  static FXF_DEVICE u32 add(u32 a, u32 b) { return fma(a, ONE, b); }
  static FXF_DEVICE u32 sub(u32 a, u32 b) { return fma(b, ONE | MINUS, a); }
  static FXF_DEVICE u32 mul(u32 a, u32 b) { return fma(a, b, MINUS); }
};

template <class T, int N, class Op>
FXF_DEVICE Pack<T, N> word_by_word(Pack<T, N> a, Pack<T, N> b, Op op) {
#pragma unroll
  for (int i = 0; i < Pack<T, N>::word_count; ++i) a.words[i] = op(a.words[i], b.words[i]);
  return a;
}

}  // namespace element

#define FXF_ON_PAIRS(name, word)                                           \
  template <class T, int N>                                                \
  FXF_DEVICE Pack<T, N> name(Pack<T, N> a, Pack<T, N> b) {                 \
    return element::word_by_word(a, b, [](u32 x, u32 y) { return word; }); \
  }

FXF_ON_PAIRS(operator+, element::Halves<T>::add(x, y))
FXF_ON_PAIRS(operator-, element::Halves<T>::sub(x, y))
FXF_ON_PAIRS(operator*, element::Halves<T>::mul(x, y))
FXF_ON_PAIRS(maximum, hardware::max_pair_or_nan<element::Halves<T>::is_bf16>(x, y))
FXF_ON_PAIRS(minimum, hardware::min_pair_or_nan<element::Halves<T>::is_bf16>(x, y))

#undef FXF_ON_PAIRS

template <class T, int N>
FXF_DEVICE Pack<T, N> operator-(Pack<T, N> a) {
  return element::word_by_word(a, a, [](u32 x, u32) { return x ^ element::Halves<T>::MINUS; });
}

template <class T, int N>
FXF_DEVICE Pack<T, N> absolute(Pack<T, N> a) {
  return element::word_by_word(a, a, [](u32 x, u32) { return x & ~element::Halves<T>::MINUS; });
}

template <class T, int N>
FXF_DEVICE Pack<T, N> choose(bool first, Pack<T, N> a, Pack<T, N> b) {
  return element::word_by_word(a, b, [=](u32 x, u32 y) { return first ? x : y; });
}

// N times a value that T holds exactly.
template <class T, int N>
FXF_DEVICE Pack<T, N> splat(float value) {
  const float pair[2] = {value, value};
  const u32 word = repack<T>(pair).words[0];
  return element::word_by_word(Pack<T, N>{}, Pack<T, N>{}, [=](u32, u32) { return word; });
}

// Elements that were loaded one by one, side by side.
template <class T, int N>
FXF_DEVICE Pack<T, N> pack_raw(const T (&xs)[N]) {
  Pack<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < N; ++i) packed.words[i / 2] |= static_cast<u32>(xs[i].bits) << i % 2 * 16;
  return packed;
}

// The vector with this number, in a pack of several.
template <int N, class T, int ALL>
FXF_DEVICE Pack<T, N> vector_at(const Pack<T, ALL>& all, int number) {
  Pack<T, N> vector;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) vector.words[i] = all.words[number * N / 2 + i];
  return vector;
}

template <class T, int ALL, int N>
FXF_DEVICE void put_vector(Pack<T, ALL>& all, int number, const Pack<T, N>& vector) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) all.words[number * N / 2 + i] = vector.words[i];
}

}  // namespace fxf
