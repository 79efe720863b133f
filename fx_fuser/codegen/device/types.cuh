// Element types, their conversions, and Pack, which holds elements as they lie in memory.
namespace fxf {

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct f8e4m3 { u8 bits; };  // torch.float8_e4m3fn, which has no infinity
struct f8e5m2 { u8 bits; };

namespace element {

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T>
constexpr bool is_narrow = same<T, f16> || same<T, bf16> || same<T, f8e4m3> || same<T, f8e5m2>;

template <class T, bool = is_narrow<T>> struct Compute { using type = T; };
template <class T> struct Compute<T, true> { using type = float; };

template <int BYTES> struct Unsigned;
template <> struct Unsigned<1> { using type = u8; };
template <> struct Unsigned<2> { using type = u16; };
template <> struct Unsigned<4> { using type = u32; };
template <> struct Unsigned<8> { using type = u64; };

template <class T> using bits_t = typename Unsigned<sizeof(T)>::type;

}  // namespace element

// The type in which arithmetic on T is done.
template <class T> using compute_t = typename element::Compute<T>::type;

template <class To, class From>
FXF_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

namespace element {

#ifdef FXF_CONVERTS_FP8
using hardware::saturate_to_e4m3x2;
using hardware::saturate_to_e5m2x2;

FXF_DEVICE float from_e4m3(u8 bits) { return hardware::from_f16(static_cast<u16>(hardware::e4m3x2_to_f16x2(bits))); }
#else
// Rounds to the nearest 8-bit float, ties to even, and stops at the code LARGEST.
template <int MANTISSA, int BIAS, u32 LARGEST>
FXF_DEVICE u32 saturate(float x) {
  if (x != x) return 0x7f;
  constexpr int dropped = 23 - MANTISSA;
  constexpr u32 smallest_normal = (128 - BIAS) << 23;
  const u32 magnitude = bit_cast<u32>(x) & 0x7fffffff;
  u32 code;
  if (magnitude < smallest_normal) {
    // The last place of `anchor` is worth one subnormal step, so the addition does the rounding.
    constexpr u32 anchor = smallest_normal + (dropped << 23);
    code = bit_cast<u32>(fabsf(x) + bit_cast<float>(anchor)) - anchor;
  } else {
    const u32 rebiased = magnitude - ((127 - BIAS) << 23);
    code = (rebiased + (1 << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;
  }
  return (code < LARGEST ? code : LARGEST) | (bit_cast<u32>(x) >> 24 & 0x80);
}

FXF_DEVICE u32 saturate_to_e4m3x2(float low, float high) {
  return saturate<3, 7, 0x7e>(low) | saturate<3, 7, 0x7e>(high) << 8;
}

FXF_DEVICE u32 saturate_to_e5m2x2(float low, float high) {
  return saturate<2, 15, 0x7b>(low) | saturate<2, 15, 0x7b>(high) << 8;
}

// Moved into the fields of an f16, the value is too small by the difference of the biases, 2^8.
FXF_DEVICE float from_e4m3(u8 bits) {
  const u32 magnitude = bits & 0x7f;
  return hardware::from_f16(magnitude == 0x7f ? 0x7fff : (bits & 0x80) << 8 | magnitude << 7) * 256.0f;
}
#endif

// Rounds two floats to a narrow type, and returns their bits side by side. In both 8-bit types the
// code for an overflow follows the largest finite one, so adding one undoes the saturation.
template <class T>
FXF_DEVICE u32 round_pair(float low, float high) {
  if constexpr (same<T, bf16>) {
    return hardware::to_bf16x2(low, high);
  } else if constexpr (same<T, f16>) {
    return hardware::to_f16x2(low, high);
  } else if constexpr (same<T, f8e5m2>) {
    return saturate_to_e5m2x2(low, high) + (fabsf(low) >= 61440.0f) + ((fabsf(high) >= 61440.0f) << 8);
  } else {
#ifdef FXF_E4M3_OVERFLOWS_TO_NAN  // for the releases of PyTorch that do not saturate
    return saturate_to_e4m3x2(low, high) + (fabsf(low) > 464.0f) + ((fabsf(high) > 464.0f) << 8);
#else
    return saturate_to_e4m3x2(low, high);
#endif
  }
}

}  // namespace element

template <class T>
FXF_DEVICE T widen(T x) {
  return x;
}

FXF_DEVICE float widen(f16 x) { return hardware::from_f16(x.bits); }
FXF_DEVICE float widen(bf16 x) { return bit_cast<float>(static_cast<u32>(x.bits) << 16); }
FXF_DEVICE float widen(f8e4m3 x) { return element::from_e4m3(x.bits); }
FXF_DEVICE float widen(f8e5m2 x) { return hardware::from_f16(x.bits << 8); }

template <class T>
FXF_DEVICE T narrow(compute_t<T> x) {
  if constexpr (element::is_narrow<T>) {
    return T{static_cast<element::bits_t<T>>(element::round_pair<T>(x, 0.0f))};
  } else {
    return x;
  }
}

// The value that x would have after a trip through memory of type T.
template <class T>
FXF_DEVICE compute_t<T> round_to(compute_t<T> x) {
  if constexpr (element::same<T, bf16>) {
    return bit_cast<float>(hardware::to_bf16x2(0.0f, x));
  } else {
    return widen(narrow<T>(x));
  }
}

// N elements in 32-bit registers. Every index must be a constant once loops are unrolled.
template <class T, int N>
struct Pack {
  static constexpr int word_count = (N * sizeof(T) + 3) / 4;
  alignas(word_count % 4 == 0 ? 16 : word_count % 2 == 0 ? 8 : 4) u32 words[word_count];

  FXF_DEVICE compute_t<T> operator[](int i) const {
    constexpr int size = sizeof(T);
    const u32 word = words[i * size / 4];
    if constexpr (size == 8) {
      return bit_cast<T>(static_cast<u64>(words[2 * i + 1]) << 32 | word);
    } else if constexpr (element::same<T, bf16>) {
      return bit_cast<float>(i % 2 ? word & 0xffff0000 : word << 16);
    } else if constexpr (element::same<T, bool>) {
      return (word & 0xffu << i % 4 * 8) != 0;
    } else {
      return widen(bit_cast<T>(static_cast<element::bits_t<T>>(word >> i * size % 4 * 8)));
    }
  }

  // An element as it lies in memory.
  FXF_DEVICE T raw(int i) const {
    return bit_cast<T>(static_cast<element::bits_t<T>>(words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8));
  }

  // Makes the compiler forget what it has unpacked, so that only the packed words stay live.
  FXF_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < word_count; ++i) hardware::pin(words[i]);
  }
};

template <class T, int N>
FXF_DEVICE Pack<T, N> pack(const compute_t<T> (&values)[N]) {
  constexpr int size = sizeof(T);
  Pack<T, N> packed = {};
  if constexpr (element::is_narrow<T>) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const u32 pair = element::round_pair<T>(values[i], i + 1 < N ? values[i + 1] : 0.0f);
      packed.words[i * size / 4] |= pair << i * size % 4 * 8;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const element::bits_t<T> bits = bit_cast<element::bits_t<T>>(values[i]);
      packed.words[i * size / 4] |= static_cast<u32>(bits) << i * size % 4 * 8;
      if constexpr (size == 8) packed.words[2 * i + 1] = bits >> 32;
    }
  }
  return packed;
}

// `pack` for values that T holds exactly. A bf16 is then the high half of its float, NaNs included.
template <class T, int N>
FXF_DEVICE Pack<T, N> repack(const compute_t<T> (&values)[N]) {
  if constexpr (element::same<T, bf16>) {
    Pack<T, N> packed;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const u32 high = i + 1 < N ? bit_cast<u32>(values[i + 1]) : 0;
      packed.words[i / 2] = hardware::high_halves(bit_cast<u32>(values[i]), high);
    }
    return packed;
  } else {
    return pack<T>(values);
  }
}

// The element with this value, which it can represent. A NaN keeps its payload where it can.
template <class T>
FXF_DEVICE T exactly(float value) {
  const float values[1] = {value};
  return bit_cast<T>(static_cast<element::bits_t<T>>(repack<T>(values).words[0]));
}

}  // namespace fxf
