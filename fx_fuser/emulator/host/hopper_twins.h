// A host twin of each function in hopper.cuh.
namespace fxf {

using TensorMap = FxfTensorMap;

struct Mbarrier {
  u64 state;
};

namespace hardware {

inline u32 shared_address(const void* p) { return static_cast<const char*>(p) - fxf_position.shared; }
inline bool is_elected() { return fxf_position.thread % 32 == 0; }

template <int COUNT>
void give_up_registers() {}

template <int COUNT>
void claim_registers() {}

inline void init_barrier(Mbarrier* barrier, u32 arrivals) { fxf_init_barrier(barrier, arrivals); }
inline void arrive(Mbarrier* barrier) { fxf_arrive(barrier, 0); }
inline void arrive_expecting(Mbarrier* barrier, u32 bytes) { fxf_arrive(barrier, bytes); }
inline void fence_async_proxy() { fxf_fence_async_proxy(); }

inline void wait_for_phase(Mbarrier* barrier, u32 parity, int line = __builtin_LINE()) {
  fxf_wait_for_phase(barrier, parity, line);
}

inline void copy_box(void* shared, const TensorMap& map, int element, int line, int matrix, Mbarrier* barrier) {
  fxf_copy_box(shared, &map, element, line, matrix, barrier);
}

inline void store_matrices(void* row, const u32* words, int line = __builtin_LINE()) {
  char* rows[32];
  fxf_shuffle(&row, rows, sizeof row, FXF_ALL_LANES, line);
  const int g = fxf_position.thread % 32 / 4, t = fxf_position.thread % 4;
  for (int i = 0; i < 4; ++i) {
    fxf_write_shared(rows[8 * i + g] + 4 * t, 4, t ? 4 : 16);
    memcpy(rows[8 * i + g] + 4 * t, words + i, 4);
  }
}

inline void wgmma_fence(int line = __builtin_LINE()) { fxf_converge(line); }
inline void wgmma_commit() { fxf_commit_wgmma(); }
inline void pin(float&) {}

template <int PENDING>
void wgmma_wait(int line = __builtin_LINE()) {
  fxf_wait_for_wgmma(PENDING, line);
}

template <bool BF16, bool A_MN_MAJOR, bool B_MN_MAJOR, int HALF_N>
void wgmma(float (&d)[HALF_N], u64 a, u64 b, bool adds) {
  fxf_start_wgmma({d, 2 * HALF_N, {a, b}, {A_MN_MAJOR, B_MN_MAJOR}, BF16 ? from_bf16 : from_f16, adds});
}

}  // namespace hardware
}  // namespace fxf
