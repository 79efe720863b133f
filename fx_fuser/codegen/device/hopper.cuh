// The PTX that only sm_90 has: mbarriers, the tensor memory accelerator (TMA) and wgmma. As with hardware.cuh, the
// emulator supplies a host twin of each function.
#ifndef FXF_EMULATED

namespace fxf {

// The driver's description of a batch of matrices, from which TMA copies boxes of 64 x 64 elements.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Counts arrivals and copied bytes. When all have come its phase ends, and the next begins.
struct Mbarrier {
  u64 state;
};

namespace hardware {

FXF_DEVICE u32 shared_address(const void* p) { return static_cast<u32>(__cvta_generic_to_shared(p)); }

// True in one lane of the warp. Under `lane == 0`, ptxas would wrap each TMA instruction in a loop over the lanes.
FXF_DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A whole warpgroup lowers its registers per thread, or waits until it can raise them.
template <int COUNT>
FXF_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
FXF_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

FXF_DEVICE void init_barrier(Mbarrier* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

FXF_DEVICE void arrive(Mbarrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives, and keeps the phase open until TMA has delivered so many bytes.
FXF_DEVICE void arrive_expecting(Mbarrier* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits until the phase of this parity has ended. A new barrier passes for parity 1. It traps rather than hang, and
// counts tries and not time, which also passes while the kernel is preempted.
FXF_DEVICE void wait_for_phase(Mbarrier* barrier, u32 parity) {
#define FXF_TRY "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra ENDED;"
  asm volatile("{ .reg .pred p; .reg .u32 tries;" FXF_TRY "mov.u32 tries, 0; AGAIN:" FXF_TRY
               "add.u32 tries, tries, 1; setp.eq.u32 p, tries, 0x4000000; @p trap; bra AGAIN; ENDED: }"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
#undef FXF_TRY
}

// Makes this thread's stores to shared memory visible to TMA and wgmma, once a barrier has followed.
FXF_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts copying the box at these coordinates, innermost first, with the 128-byte swizzle. Past an edge it gives zeros.
FXF_DEVICE void copy_box(void* shared, const TensorMap& map, int element, int line, int matrix, Mbarrier* barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
               ::"r"(shared_address(shared)), "l"(&map), "r"(element), "r"(line), "r"(matrix), "r"(shared_address(barrier))
               : "memory");
}

// Stores four 8 x 8 matrices, of which lane 4g + t holds columns 2t and 2t + 1 of row g. Lane 8i + r says where row r
// of matrix i goes.
FXF_DEVICE void store_matrices(void* row, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

FXF_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FXF_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of the warp's committed groups but the newest PENDING.
template <int PENDING>
FXF_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from reading a sum before the wait that completes it.
FXF_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Starts d = a b, or d += a b, by a warpgroup, for a of 64 x 16 and b of 16 x N, given as descriptors. In lane 4g + t
// of warp w, d[4j + i] is row 16w + g + 8 (i / 2) and column 8j + 2t + i % 2.
template <bool BF16, bool A_MN_MAJOR, bool B_MN_MAJOR, int HALF_N>
FXF_DEVICE void wgmma(float (&d)[HALF_N], u64 a, u64 b, bool adds) {
#define FXF_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FXF_32(i) FXF_4(i), FXF_4(i + 4), FXF_4(i + 8), FXF_4(i + 12), FXF_4(i + 16), FXF_4(i + 20), FXF_4(i + 24), FXF_4(i + 28)
#define FXF_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define FXF_WGMMA(shape, type, sums, operands, flag, majors, ...)                                                  \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " flag ", 0; wgmma.mma_async.sync.aligned." shape ".f32." type "." type \
               " {" FXF_TEN() FXF_TEN(1) FXF_TEN(2) sums "}, " operands ", p, 1, 1, " majors "; }"                   \
               : __VA_ARGS__                                                                                       \
               : "l"(a), "l"(b), "r"(u32(adds)), "n"(int(A_MN_MAJOR)), "n"(int(B_MN_MAJOR)))
#define FXF_N64(type) FXF_WGMMA("m64n64k16", type, "%30, %31", "%32, %33", "%34", "%35, %36", FXF_32(0))
#define FXF_N128(type)                                                                                        \
  FXF_WGMMA("m64n128k16", type, FXF_TEN(3) FXF_TEN(4) FXF_TEN(5) "%60, %61, %62, %63", "%64, %65", "%66", "%67, %68", \
            FXF_32(0), FXF_32(32))
  static_assert(HALF_N == 32 || HALF_N == 64, "N is 64 or 128");
  if constexpr (HALF_N == 32 && BF16) FXF_N64("bf16");
  else if constexpr (HALF_N == 32) FXF_N64("f16");
  else if constexpr (BF16) FXF_N128("bf16");
  else FXF_N128("f16");
#undef FXF_4
#undef FXF_32
#undef FXF_TEN
#undef FXF_WGMMA
#undef FXF_N64
#undef FXF_N128
}

}  // namespace hardware
}  // namespace fxf

#endif  // FXF_EMULATED
