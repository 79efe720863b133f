namespace fxf {

// Computes: sum
// Schedule: reduction
//   row: [65536] as all steps x 132 blocks x 4 unrolled x 8 threads
//   col: [1024] as 4 blocks x 32 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256, 4) fused_sum_75e6daa29185(
    const bf16* in0, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_block = block / 4;
  const int col_block = block % 4;
  const int row_thread = thread / 32;
  const int col_thread = thread % 32;
  const int col = col_block * 32 + col_thread;
  Sum<float> sum_0[8];
  #pragma unroll 1
  for (int row_step = 0; row_step * 4224 + row_block * 32 < 65536; ++row_step) {
    Pack<bf16, 8> in0_0[4];
    #pragma unroll
    for (int row_u = 0; row_u < 4; ++row_u) {
      const int row = row_step * 4224 + row_block * 32 + row_u * 8 + row_thread;
      in0_0[row_u] = load<8>(&in0[row * 1024 + col * 8]);
    }
    #pragma unroll
    for (int row_u = 0; row_u < 4; ++row_u) {
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) sum_0[cv].add(in0_0[row_u][cv]);
    }
  }
  auto* slots_0 = shared_memory<Sum<float>>(0);
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) Team<8, 32, 256>::publish(sum_0[cv], slots_0 + cv * 256);
  auto* totals_0 = shared_memory<Sum<float>>(8192);
  sync_block();
  Team<8, 32, 256>::add_up<8>(slots_0, totals_0);
  sync_block();
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) sum_0[cv] = Team<8, 32, 256>::total(totals_0, cv);
  float out0_0[8];
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) out0_0[cv] = sum_0[cv].value;
  if (row_thread == 0) store<4>(&out0[row_block * 1024 + col * 8], pack<float>(out0_0));
}

}  // namespace fxf

namespace fxf {

// Computes: sum
// Schedule: reduction
//   row: [132] as 3 unrolled x 64 threads
//   col: [1024] as 128 blocks x 8 threads
extern "C" __global__ void __launch_bounds__(512, 2) fused_sum_f6eed8cc60f7(
    const float* in0, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const int col = block * 8 + col_thread;
  Sum<float> sum_0;
  Pack<float, 1> in0_0[3];
  #pragma unroll
  for (int row_u = 0; row_u < 3; ++row_u) {
    const bool row_live = row_u * 64 + row_thread < 132;
    const int row = row_live ? row_u * 64 + row_thread : 131;
    in0_0[row_u] = load<1>(&in0[row * 1024 + col]);
  }
  #pragma unroll
  for (int row_u = 0; row_u < 3; ++row_u) {
    const bool row_live = row_u * 64 + row_thread < 132;
    if (row_live) sum_0.add(in0_0[row_u][0]);
  }
  auto* slots_0 = shared_memory<Sum<float>>(0);
  Team<64, 8, 512>::publish(sum_0, slots_0);
  sync_block();
  sum_0 = Team<64, 8, 512>::collect(slots_0, false);
  if (row_thread == 0) store_one(&out0[col], sum_0.value);
}

}  // namespace fxf
