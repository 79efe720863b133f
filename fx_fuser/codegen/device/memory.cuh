// Loads, stores and atomics on global memory. Loads are coherent (never ld.global.nc), because a
// kernel may write in place, and may start before its predecessor has finished.
namespace fxf {

namespace element {

// How N elements are moved W at a time. The pointer must be aligned to `bytes`.
template <class T, int N, int W>
struct Accesses {
  static constexpr int count = N / W;
  static constexpr int bytes = W * sizeof(T);
  static_assert(N % W == 0, "the width of an access must divide the number of elements");
  static_assert(16 % bytes == 0, "an access is 1, 2, 4, 8 or 16 bytes");
};

}  // namespace element

// The N elements at `p`, read W at a time. Unless `on`, it gives zeros and touches no memory.
template <int N, int W = N, class T>
FXF_DEVICE Pack<T, N> load(const T* p, bool on = true) {
  constexpr int bytes = element::Accesses<T, N, W>::bytes;
  Pack<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < element::Accesses<T, N, W>::count; ++i) {
    if constexpr (bytes >= 4) {
      hardware::read_global<bytes>(packed.words + i * bytes / 4, p + i * W, on);
    } else {
      u32 piece = 0;
      hardware::read_global<bytes>(&piece, p + i * W, on);
      packed.words[i * bytes / 4] |= piece << i * bytes % 4 * 8;
    }
  }
  return packed;
}

// For kernels that are written by hand, such as the tests'.
template <class T>
FXF_DEVICE compute_t<T> load_one(const T* p, bool on = true) {
  return load<1>(p, on)[0];
}

template <int W, class T, int N>
FXF_DEVICE void store(T* p, const Pack<T, N>& packed) {
  constexpr int bytes = element::Accesses<T, N, W>::bytes;
#pragma unroll
  for (int i = 0; i < element::Accesses<T, N, W>::count; ++i) {
    if constexpr (bytes >= 4) {
      hardware::write_global<bytes>(p + i * W, packed.words + i * bytes / 4);
    } else {
      const u32 piece = packed.words[i * bytes / 4] >> i * bytes % 4 * 8;
      hardware::write_global<bytes>(p + i * W, &piece);
    }
  }
}

template <class T>
FXF_DEVICE void store_one(T* p, compute_t<T> value) {
  const compute_t<T> values[1] = {value};
  store<1>(p, pack<T>(values));
}

namespace element {

template <class T>
constexpr bool is_word_integer = same<T, i32> || same<T, u32> || same<T, i64> || same<T, u64>;

// Replaces *p by update(*p) with a compare-and-swap on the aligned word that holds it.
template <class T, class Update>
FXF_DEVICE compute_t<T> update_atomically(T* p, Update update) {
  using Word = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::type;
  const int shift = reinterpret_cast<u64>(p) % sizeof(Word) / sizeof(T) * sizeof(T) * 8;
  Word word = hardware::peek_word<Word>(p);
  while (true) {
    const bits_t<T> before = static_cast<bits_t<T>>(word >> shift);
    const compute_t<T> old = widen(bit_cast<T>(before));
    const bits_t<T> after = bit_cast<bits_t<T>>(narrow<T>(update(old)));
    if (after == before) return old;
    const Word desired = word ^ static_cast<Word>(before ^ after) << shift;
    const Word found = hardware::compare_and_swap_word(p, word, desired);
    if (found == word) return old;
    word = found;
  }
}

// The hardware adds 16-bit floats in pairs. The neighbour gets -0, which changes no number.
template <class T, class AddPair>
FXF_DEVICE float add_in_pair(T* p, float value, AddPair add_pair) {
  const bool high = reinterpret_cast<u64>(p) & 2;
  const u32 old = add_pair(&p->bits, round_pair<T>(high ? -0.0f : value, high ? value : -0.0f));
  return widen(T{static_cast<u16>(high ? old >> 16 : old)});
}

}  // namespace element

// Each atomic returns the value that it found.
template <class T>
FXF_DEVICE compute_t<T> atomic_add(T* p, compute_t<T> value) {
  if constexpr (sizeof(T) >= 4) {
    return hardware::fetch_add(p, value);
  } else if constexpr (element::same<T, f16>) {
    return element::add_in_pair(p, value, [](u16* at, u32 pair) { return hardware::fetch_add_f16x2(at, pair); });
#ifdef FXF_ADDS_BF16
  } else if constexpr (element::same<T, bf16>) {
    return element::add_in_pair(p, value, [](u16* at, u32 pair) { return hardware::fetch_add_bf16x2(at, pair); });
#endif
  } else {
    return element::update_atomically(p, [=](compute_t<T> old) { return old + round_to<T>(value); });
  }
}

// Adds N floats, W at a time where the hardware can. Each element is atomic, and the vector as a whole is not.
template <int W, class T, int N>
FXF_DEVICE void atomic_add(T* p, const Pack<T, N>& packed) {
#ifdef FXF_ADDS_VECTORS
  if constexpr (W > 1) {
    constexpr int words = element::Accesses<T, N, W>::bytes / 4;
#pragma unroll
    for (int i = 0; i < N / W; ++i) {
      if constexpr (sizeof(T) == 4) {
        hardware::add_floats<words>(p + i * W, packed.words + i * words);
      } else {
        hardware::add_pairs<words, element::same<T, bf16>>(p + i * W, packed.words + i * words);
      }
    }
    return;
  }
#endif
#pragma unroll
  for (int i = 0; i < N; ++i) atomic_add(p + i, packed[i]);
}

template <class T>
FXF_DEVICE compute_t<T> atomic_mul(T* p, compute_t<T> value) {
  return element::update_atomically(p, [=](compute_t<T> old) { return old * round_to<T>(value); });
}

// A NaN on either side wins, here and in atomic_max.
template <class T>
FXF_DEVICE compute_t<T> atomic_min(T* p, compute_t<T> value) {
  if constexpr (element::is_word_integer<T>) {
    return hardware::fetch_min(p, value);
  } else {
    return element::update_atomically(p, [=](compute_t<T> old) { return value < old || value != value ? value : old; });
  }
}

template <class T>
FXF_DEVICE compute_t<T> atomic_max(T* p, compute_t<T> value) {
  if constexpr (element::is_word_integer<T>) {
    return hardware::fetch_max(p, value);
  } else {
    return element::update_atomically(p, [=](compute_t<T> old) { return value > old || value != value ? value : old; });
  }
}

}  // namespace fxf
