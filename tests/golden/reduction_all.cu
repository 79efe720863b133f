namespace fxf {

// Computes: to_copy, sub, pow, mean
// Schedule: reduction
//   row: [] as 1 thread
//   col: [33554432] as all steps x 528 blocks x 2 unrolled x 256 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256, 4) fused_sub_pow_mean_2ab06fe04457(
    const bf16* in0, const bf16* in1, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  Sum<float> sum_0;
  #pragma unroll 1
  for (int col_step = 0; col_step * 270336 + block * 512 < 4194304; ++col_step) {
    Pack<bf16, 8> in0_0[2];
    Pack<bf16, 8> in1_0[2];
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      const int col = col_step * 270336 + block * 512 + col_u * 256 + thread;
      in0_0[col_u] = load<8>(&in0[col * 8]);
      in1_0[col_u] = load<8>(&in1[col * 8]);
    }
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float sub_0 = in0_0[col_u][cv] - in1_0[col_u][cv];
        const float mul_0 = sub_0 * sub_0;
        sum_0.add(mul_0);
      }
    }
  }
  auto* slots_0 = shared_memory<Sum<float>>(0);
  Team<256, 1, 256>::publish(sum_0, slots_0);
  sync_block();
  sum_0 = Team<256, 1, 256>::collect(slots_0, false);
  if (thread == 0) store_one(&out0[block], sum_0.value);
}

}  // namespace fxf

namespace fxf {

// Computes: to_copy, sub, pow, mean
// Schedule: reduction
//   row: [] as 1 thread
//   col: [528] as 3 unrolled x 64 threads x 4 elements
extern "C" __global__ void __launch_bounds__(64, 16) fused_sub_pow_mean_7ca5edc8fc43(
    const float* in0, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  Sum<float> sum_0;
  Pack<float, 4> in0_0[3];
  #pragma unroll
  for (int col_u = 0; col_u < 3; ++col_u) {
    const bool col_live = col_u * 64 + thread < 132;
    const int col = col_live ? col_u * 64 + thread : 131;
    in0_0[col_u] = load<4>(&in0[col * 4]);
  }
  #pragma unroll
  for (int col_u = 0; col_u < 3; ++col_u) {
    const bool col_live = col_u * 64 + thread < 132;
    #pragma unroll
    for (int cv = 0; cv < 4; ++cv) if (col_live) sum_0.add(in0_0[col_u][cv]);
  }
  auto* slots_0 = shared_memory<Sum<float>>(0);
  Team<64, 1, 64>::publish(sum_0, slots_0);
  sync_block();
  sum_0 = Team<64, 1, 64>::collect(slots_0, false);
  const float mul_0 = sum_0.value * 2.9802322e-08f;
  if (thread == 0) store_one(&out0[0], mul_0);
}

}  // namespace fxf
