// All inline PTX, and CUDA's builtins, behind small functions. The emulator defines FXF_EMULATED and supplies a host
// twin of each function. `fxf::hardware` is for the other headers; kernels use the rest.
#ifndef FXF_EMULATED

#define FXF_DEVICE __device__ __forceinline__

#ifndef __CUDACC_RTC__  // NVRTC declares it
extern "C" __device__ void __assertfail(const char*, const char*, unsigned int, const char*, size_t);
#endif

namespace fxf {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

FXF_DEVICE int thread_index() { return threadIdx.x; }
FXF_DEVICE int block_index() { return blockIdx.x; }
FXF_DEVICE void assume(bool fact) { __builtin_assume(fact); }

FXF_DEVICE void sync_warp() { __syncwarp(); }
FXF_DEVICE void sync_block() { __syncthreads(); }

FXF_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// Waits for the whole cluster, but orders no memory, and so does not wait for this thread's stores.
FXF_DEVICE void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// Waits until the previous kernel has finished, and its stores are visible.
FXF_DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start up, once every block has said so.
FXF_DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

FXF_DEVICE void await_predecessor() {
  wait_for_predecessor();
  release_successor();
}

// Waits for this thread's own copy_async calls. Other threads need a barrier after it.
FXF_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copy_async calls.
FXF_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest PENDING.
template <int PENDING>
FXF_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Asks for the line around `p` in L2.
FXF_DEVICE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

FXF_DEVICE void device_assert(bool ok, const char* message) {
  if (__builtin_expect(ok, true)) return;
  __assertfail(message, "fx_fuser", 0, "kernel", sizeof(char));
  __builtin_unreachable();
}

FXF_DEVICE u32 mul_high(u32 a, u32 b) { return __umulhi(a, b); }

FXF_DEVICE float approx_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FXF_DEVICE float approx_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FXF_DEVICE float approx_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T>
FXF_DEVICE T* shared_memory(int byte_offset) {
  extern __shared__ __align__(16) char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + byte_offset);
}

template <class T>
FXF_DEVICE T load_shared(const T* p) {
  return *p;
}

template <class T>
FXF_DEVICE void store_shared(T* p, const T& value) {
  *p = value;
}

// Reads the same place in the shared memory of the cluster's block number `rank`.
template <class T>
FXF_DEVICE T load_from_peer(const T* p, int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(p) : "r"(rank));
#endif
  return *p;
}

namespace hardware {

template <class T, class Exchange>
FXF_DEVICE T exchange_words(T value, Exchange exchange) {
  constexpr int count = (sizeof(T) + 3) / 4;
  u32 words[count] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < count; ++i) words[i] = exchange(words[i]);
  memcpy(&value, words, sizeof(T));
  return value;
}

FXF_DEVICE void pin(u32& word) { asm volatile("" : "+r"(word)); }

// Global accesses are PTX because nvcc is free to split a C++ vector access, and turns a
// conditional one into a branch that keeps the loads after it from overlapping with it.
#define FXF_WHEN(flag, access) "{ .reg .pred on; setp.ne.u32 on, " flag ", 0; @on " access "; }"

// A predicated load into `w`, which stays as it is unless `on`.
// One or two bytes are zero-extended to a word.
template <int BYTES>
FXF_DEVICE void read_global(u32* w, const void* p, bool on) {
  const u32 flag = on;
  if constexpr (BYTES == 1) {
    asm volatile(FXF_WHEN("%2", "ld.global.u8 %0, [%1]") : "+r"(w[0]) : "l"(p), "r"(flag));
  } else if constexpr (BYTES == 2) {
    asm volatile(FXF_WHEN("%2", "ld.global.u16 %0, [%1]") : "+r"(w[0]) : "l"(p), "r"(flag));
  } else if constexpr (BYTES == 4) {
    asm volatile(FXF_WHEN("%2", "ld.global.b32 %0, [%1]") : "+r"(w[0]) : "l"(p), "r"(flag));
  } else if constexpr (BYTES == 8) {
    asm volatile(FXF_WHEN("%3", "ld.global.v2.b32 {%0, %1}, [%2]") : "+r"(w[0]), "+r"(w[1]) : "l"(p), "r"(flag));
  } else {
    asm volatile(FXF_WHEN("%5", "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                 : "l"(p), "r"(flag));
  }
}

#undef FXF_WHEN

template <int BYTES>
FXF_DEVICE void write_global(void* p, const u32* w) {
  if constexpr (BYTES == 1) {
    asm volatile("st.global.u8 [%0], %1;" ::"l"(p), "r"(w[0]) : "memory");
  } else if constexpr (BYTES == 2) {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(p), "r"(w[0]) : "memory");
  } else if constexpr (BYTES == 4) {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(p), "r"(w[0]) : "memory");
  } else if constexpr (BYTES == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(p), "r"(w[0]), "r"(w[1]) : "memory");
  } else {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
  }
}

template <int BYTES>
FXF_DEVICE void start_copy(void* shared, const void* global) {
  const u32 to = static_cast<u32>(__cvta_generic_to_shared(shared));
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES) : "memory");
  }
}

// The atomics return the old value; ptxas turns one whose result is unused into a `red`.
template <class Word, class T>
FXF_DEVICE Word* word_around(T* p) {
  return reinterpret_cast<Word*>(reinterpret_cast<char*>(p) - reinterpret_cast<u64>(p) % sizeof(Word));
}

template <class Word, class T>
FXF_DEVICE Word peek_word(T* p) {
  return *word_around<volatile Word>(p);
}

template <class Word, class T>
FXF_DEVICE Word compare_and_swap_word(T* p, Word expected, Word desired) {
  return atomicCAS(word_around<Word>(p), expected, desired);
}

template <class T>
FXF_DEVICE T fetch_add(T* p, T value) {
  return atomicAdd(p, value);
}

FXF_DEVICE i64 fetch_add(i64* p, i64 value) { return atomicAdd(reinterpret_cast<u64*>(p), static_cast<u64>(value)); }

template <class T>
FXF_DEVICE T fetch_min(T* p, T value) {
  return atomicMin(p, value);
}

template <class T>
FXF_DEVICE T fetch_max(T* p, T value) {
  return atomicMax(p, value);
}

// These two add to both halves of the word around `p`.
FXF_DEVICE u32 fetch_add_f16x2(u16* p, u32 pair) {
  asm volatile("atom.global.add.noftz.f16x2 %0, [%1], %0;" : "+r"(pair) : "l"(word_around<u32>(p)) : "memory");
  return pair;
}

#if __CUDA_ARCH__ >= 900
#define FXF_ADDS_BF16
FXF_DEVICE u32 fetch_add_bf16x2(u16* p, u32 pair) {
  asm volatile("atom.global.add.noftz.bf16x2 %0, [%1], %0;" : "+r"(pair) : "l"(word_around<u32>(p)) : "memory");
  return pair;
}
#endif

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
#define FXF_ADDS_VECTORS

// These two add 2 or 4 floats, or 1, 2 or 4 pairs of 16-bit floats, to as many at `p`, which is aligned to them all.
template <int WORDS>
FXF_DEVICE void add_floats(void* p, const u32* w) {
  if constexpr (WORDS == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(p), "f"(__uint_as_float(w[0])),
                 "f"(__uint_as_float(w[1])), "f"(__uint_as_float(w[2])), "f"(__uint_as_float(w[3]))
                 : "memory");
  } else {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(p), "f"(__uint_as_float(w[0])),
                 "f"(__uint_as_float(w[1]))
                 : "memory");
  }
}

template <int WORDS, bool BF16>
FXF_DEVICE void add_pairs(void* p, const u32* w) {
#define FXF_ADD_PAIRS(type)                                                                                          \
  if constexpr (WORDS == 4) {                                                                                        \
    asm volatile("red.global.add.noftz.v4." type " [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(w[0]), "r"(w[1]),          \
                 "r"(w[2]), "r"(w[3])                                                                                \
                 : "memory");                                                                                        \
  } else if constexpr (WORDS == 2) {                                                                                 \
    asm volatile("red.global.add.noftz.v2." type " [%0], {%1, %2};" ::"l"(p), "r"(w[0]), "r"(w[1]) : "memory");      \
  } else {                                                                                                           \
    asm volatile("red.global.add.noftz." type " [%0], %1;" ::"l"(p), "r"(w[0]) : "memory");                          \
  }
  if constexpr (BF16) {
    FXF_ADD_PAIRS("bf16x2")
  } else {
    FXF_ADD_PAIRS("f16x2")
  }
#undef FXF_ADD_PAIRS
}
#endif

// d += a b, by a whole warp, for a of 16 x 16 and b of 16 x 8. Each word holds two neighbours along k. Lane 4g + t has:
//   a: rows g and g + 8 at k = 2t, and the same rows at k = 2t + 8     b: column g at k = 2t, and at k = 2t + 8
//   d: columns 2t and 2t + 1 of row g, and the same of row g + 8
template <bool BF16>
FXF_DEVICE void mma_m16n8k16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define FXF_MMA(type)                                                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                              \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (BF16) FXF_MMA("bf16");
  else FXF_MMA("f16");
#undef FXF_MMA
}

FXF_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

FXF_DEVICE float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// The same for two bf16 or two f16 at once.
template <bool BF16>
FXF_DEVICE u32 max_pair_or_nan(u32 a, u32 b) {
  if constexpr (BF16) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <bool BF16>
FXF_DEVICE u32 min_pair_or_nan(u32 a, u32 b) {
  if constexpr (BF16) asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

struct WideProduct {
  u32 low, high;
};

// The 64-bit product of two words, in one instruction. Written in C++, it becomes two, or drags the arithmetic around
// it into 64 bits.
FXF_DEVICE WideProduct multiply_wide(u32 a, u32 b) {
  WideProduct product;
  asm("{ .reg .u64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(product.low), "=r"(product.high)
      : "r"(a), "r"(b));
  return product;
}

FXF_DEVICE u32 high_halves(u32 low, u32 high) { return __byte_perm(low, high, 0x7632); }

// Four of the eight bytes of `a` and `b`, which the selector's hex digits number.
FXF_DEVICE u32 pick_bytes(u32 a, u32 b, u32 selector) { return __byte_perm(a, b, selector); }

// (x & mask) ^ flip. The compiler takes two instructions for it when both are constants.
FXF_DEVICE u32 mask_and_flip(u32 x, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flip));
  return x;
}

FXF_DEVICE float from_f16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FXF_DEVICE u32 to_f16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FXF_DEVICE u32 to_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// An fma on two bf16 at once, one in each half of its operands.
FXF_DEVICE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

FXF_DEVICE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

#if __CUDA_ARCH__ >= 890
#define FXF_CONVERTS_FP8
FXF_DEVICE u32 e4m3x2_to_f16x2(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

FXF_DEVICE u32 saturate_to_e4m3x2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

FXF_DEVICE u32 saturate_to_e5m2x2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

}  // namespace hardware

// A shuffle gives the value that another lane holds. All 32 lanes of the warp must make the same one.
template <class T>
FXF_DEVICE T shuffle_xor(T value, int mask) {
  return hardware::exchange_words(value, [=](u32 word) { return __shfl_xor_sync(~0u, word, mask); });
}

// The value of the lane `delta` below. The first `delta` lanes keep their own.
template <class T>
FXF_DEVICE T shuffle_up(T value, int delta) {
  return hardware::exchange_words(value, [=](u32 word) { return __shfl_up_sync(~0u, word, delta); });
}

template <class T>
FXF_DEVICE T shuffle(T value, int lane) {
  return hardware::exchange_words(value, [=](u32 word) { return __shfl_sync(~0u, word, lane); });
}

}  // namespace fxf

#endif  // FXF_EMULATED
