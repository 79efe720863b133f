// CUDA's keywords, and a host twin of each function in hardware.cuh.
#define FXF_EMULATED
#define FXF_ADDS_BF16
#define FXF_ADDS_VECTORS
#define FXF_DEVICE inline
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

namespace fxf {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

inline int thread_index() { return fxf_position.thread; }
inline int block_index() { return fxf_position.block; }
inline void assume(bool fact) {
  if (!fact) fxf_fail_assertion("the compiler was told to assume what is false");
}

inline void sync_warp(int line = __builtin_LINE()) { fxf_sync_warp(line); }
inline void sync_block(int line = __builtin_LINE()) { fxf_sync_block(line); }
inline void sync_cluster(int line = __builtin_LINE()) { fxf_sync_cluster(line); }
inline void meet_cluster(int line = __builtin_LINE()) { fxf_sync_cluster(line); }
inline void wait_for_predecessor() {}
inline void release_successor() {}
inline void await_predecessor() {}
inline void prefetch(const void*) {}
inline void commit_copies() { fxf_commit_copies(); }

inline void wait_for_copies() {
  fxf_commit_copies();
  fxf_wait_for_copies(0);
}

template <int PENDING>
void wait_for_copy_groups() {
  fxf_wait_for_copies(PENDING);
}

inline void device_assert(bool ok, const char* message) {
  if (!ok) fxf_fail_assertion(message);
}

inline u32 mul_high(u32 a, u32 b) { return static_cast<u64>(a) * b >> 32; }

template <class T>
T* shared_memory(int byte_offset) {
  return reinterpret_cast<T*>(fxf_position.shared + byte_offset);
}

template <class T>
T load_shared(const T* p) {
  fxf_read_shared(p, sizeof(T), alignof(T));
  return *p;
}

template <class T>
void store_shared(T* p, const T& value) {
  fxf_write_shared(p, sizeof(T), alignof(T));
  *p = value;
}

template <class T>
T load_from_peer(const T* p, int rank) {
  return *static_cast<const T*>(fxf_read_peer(p, sizeof(T), alignof(T), rank));
}

template <class T>
T shuffle(T value, int lane, int line = __builtin_LINE()) {
  T result = value;
  fxf_shuffle(&value, &result, sizeof(T), lane & 31, line);
  return result;
}

template <class T>
T shuffle_xor(T value, int mask, int line = __builtin_LINE()) {
  return shuffle(value, fxf_position.thread ^ mask, line);
}

template <class T>
T shuffle_up(T value, int delta, int line = __builtin_LINE()) {
  const int lane = fxf_position.thread % 32;
  return shuffle(value, lane < delta ? lane : lane - delta, line);
}

namespace hardware {

inline float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }

inline void pin(u32&) {}

template <int BYTES>
void read_global(u32* words, const void* p, bool on) {
  if (!on) return;
  fxf_read_global(p, BYTES);
  words[0] = 0;
  memcpy(words, p, BYTES);
}

template <int BYTES>
void write_global(void* p, const u32* words) {
  fxf_write_global(p, BYTES);
  memcpy(p, words, BYTES);
}

template <int BYTES>
void start_copy(void* shared, const void* global) {
  fxf_read_global(global, BYTES);
  fxf_start_copy(shared, BYTES);
  memcpy(shared, global, BYTES);
}

// Only the element is checked: the rest of its word may lie outside the tensor, and never changes.
template <class Word, class T>
Word& checked_word(T* p) {
  fxf_atomic(p, sizeof(T));
  return *reinterpret_cast<Word*>(reinterpret_cast<u64>(p) / sizeof(Word) * sizeof(Word));
}

template <class T>
T replace(T& place, T value) {
  const T old = place;
  place = value;
  return old;
}

template <class Word, class T>
Word peek_word(T* p) {
  return checked_word<Word>(p);
}

template <class Word, class T>
Word compare_and_swap_word(T* p, Word expected, Word desired) {
  Word& word = checked_word<Word>(p);
  return replace(word, word == expected ? desired : word);
}

template <class T>
T fetch_add(T* p, T value) {
  T& word = checked_word<T>(p);
  return replace(word, word + value);
}

template <class T>
T fetch_min(T* p, T value) {
  T& word = checked_word<T>(p);
  return replace(word, min(word, value));
}

template <class T>
T fetch_max(T* p, T value) {
  T& word = checked_word<T>(p);
  return replace(word, max(word, value));
}

inline float max_or_nan(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a > b || (a == b && !__builtin_signbit(a)) ? a : b;
}

inline float min_or_nan(float a, float b) { return a != a || b != b ? __builtin_nanf("") : -max_or_nan(-a, -b); }

struct WideProduct {
  u32 low, high;
};

inline WideProduct multiply_wide(u32 a, u32 b) { return {a * b, mul_high(a, b)}; }

inline u32 high_halves(u32 low, u32 high) { return low >> 16 | (high & 0xffff0000); }

inline u32 pick_bytes(u32 a, u32 b, u32 selector) {
  const u64 bytes = static_cast<u64>(b) << 32 | a;
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return picked;
}

inline u32 mask_and_flip(u32 x, u32 mask, u32 flip) { return (x & mask) ^ flip; }

inline float from_bf16(u16 bits) { return __builtin_bit_cast(float, static_cast<u32>(bits) << 16); }

inline float from_f16(u16 bits) {
  const u32 sign = (bits & 0x8000u) << 16;
  const u32 fields = (bits & 0x7fffu) << 13;
  if (fields >= 0x1f << 23) return __builtin_bit_cast(float, sign | 0x7f800000 | fields);
  return __builtin_bit_cast(float, sign | fields) * 0x1p112f;
}

inline u32 to_bf16(float x) {
  const u32 bits = __builtin_bit_cast(u32, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 to_f16(float x) {
  if (x != x) return 0x7fff;
  const u32 sign = __builtin_bit_cast(u32, x) >> 16 & 0x8000;
  const float magnitude = fabsf(x);
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<u32>(rintf(magnitude * 0x1p24f));
  const u32 rebiased = __builtin_bit_cast(u32, magnitude) - (112 << 23);
  return sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
}

inline u32 to_f16x2(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
inline u32 to_bf16x2(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

template <bool BF16>
u32 max_pair_or_nan(u32 a, u32 b) {
  const auto widen = BF16 ? from_bf16 : from_f16;
  const auto half = [=](int at) { return max_or_nan(widen(a >> at), widen(b >> at)); };
  return (BF16 ? to_bf16x2 : to_f16x2)(half(0), half(16));
}

template <bool BF16>
u32 min_pair_or_nan(u32 a, u32 b) {
  const auto widen = BF16 ? from_bf16 : from_f16;
  const auto half = [=](int at) { return min_or_nan(widen(a >> at), widen(b >> at)); };
  return (BF16 ? to_bf16x2 : to_f16x2)(half(0), half(16));
}

// It rounds twice, which makes no difference to a plain sum or product.
inline u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  const auto half = [=](int at) { return from_bf16(a >> at) * from_bf16(b >> at) + from_bf16(c >> at); };
  return to_bf16x2(half(0), half(16));
}

inline u32 fma_f16x2(u32 a, u32 b, u32 c) {
  const auto half = [=](int at) { return from_f16(a >> at) * from_f16(b >> at) + from_f16(c >> at); };
  return to_f16x2(half(0), half(16));
}

template <bool BF16>
void mma_m16n8k16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], int line = __builtin_LINE()) {
  struct Operands {
    u32 a[4], b[2];
  };
  const Operands mine = {{a[0], a[1], a[2], a[3]}, {b[0], b[1]}};
  Operands all[32];
  fxf_shuffle(&mine, all, sizeof mine, FXF_ALL_LANES, line);
  const auto half = [](u32 word, int k) { return BF16 ? from_bf16(word >> k % 2 * 16) : from_f16(word >> k % 2 * 16); };
  const int g = fxf_position.thread % 32 / 4, t = fxf_position.thread % 4;
  for (int i = 0; i < 4; ++i) {
    const int column = 2 * t + i % 2;
    for (int k = 0; k < 16; ++k) {
      d[i] += half(all[4 * g + k % 8 / 2].a[i / 2 + k / 8 * 2], k) * half(all[4 * column + k % 8 / 2].b[k / 8], k);
    }
  }
}

// Adding -0 leaves the bits alone, so that a neighbour outside the tensor is never changed.
inline u32 fetch_add_pair(u16* p, u32 pair, float (*from)(u16), u32 (*to)(float)) {
  u32& word = checked_word<u32>(p);
  const auto sum = [=](u16 old, u16 added) { return added == 0x8000 ? old : to(from(old) + from(added)); };
  return replace(word, sum(word, pair) | sum(word >> 16, pair >> 16) << 16);
}

inline u32 fetch_add_f16x2(u16* p, u32 pair) { return fetch_add_pair(p, pair, from_f16, to_f16); }
inline u32 fetch_add_bf16x2(u16* p, u32 pair) { return fetch_add_pair(p, pair, from_bf16, to_bf16); }

template <int WORDS>
void add_floats(void* p, const u32* w) {
  fxf_atomic(p, 4 * WORDS);
  for (int i = 0; i < WORDS; ++i) static_cast<float*>(p)[i] += __builtin_bit_cast(float, w[i]);
}

template <int WORDS, bool BF16>
void add_pairs(void* p, const u32* w) {
  fxf_atomic(p, 4 * WORDS);
  for (int i = 0; i < WORDS; ++i) (BF16 ? fetch_add_bf16x2 : fetch_add_f16x2)(static_cast<u16*>(p) + 2 * i, w[i]);
}

}  // namespace hardware

inline float approx_exp2(float x) { return hardware::flush(exp2f(hardware::flush(x))); }
inline float approx_reciprocal(float x) { return hardware::flush(1.0f / hardware::flush(x)); }
inline float approx_rsqrt(float x) { return rsqrtf(hardware::flush(x)); }

// Calls a kernel with the bytes of a launch, in which each parameter has its natural alignment.
namespace calling {

template <class T>
const T& take(const char*& cursor) {
  cursor += -reinterpret_cast<u64>(cursor) % alignof(T) + sizeof(T);
  return *reinterpret_cast<const T*>(cursor - sizeof(T));
}

// Only braces promise to evaluate arguments from left to right, hence a constructor.
struct Call {
  template <class... P>
  Call(void (*kernel)(P...), const P&... arguments) {
    kernel(arguments...);
  }
};

template <class... P>
void call(void (*kernel)(P...), const char* cursor) {
  Call{kernel, take<P>(cursor)...};
}

template <class... P>
constexpr int parameter_bytes(void (*)(P...)) {
  u64 bytes = 0;
  ((bytes += -bytes % alignof(P) + sizeof(P)), ...);
  return bytes;
}

}  // namespace calling
}  // namespace fxf

#define FXF_EXPORT(name)                                                                          \
  extern "C" [[gnu::visibility("default")]] void fxf_call_##name(const char* arguments) {         \
    fxf::calling::call(fxf::name, arguments);                                                     \
  }                                                                                               \
  extern "C" [[gnu::visibility("default")]] const int fxf_bytes_##name = fxf::calling::parameter_bytes(fxf::name);
