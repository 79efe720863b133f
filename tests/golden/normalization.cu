namespace fxf {

// Computes: to_copy, pow, mean, add, rsqrt, mul
// Schedule: normalization
//   row: [8192] as 8192 blocks
//   col: [4096] as 4 unrolled x 128 threads x 8 elements
extern "C" __global__ void __launch_bounds__(128) fused_pow_mean_add_rsqrt_54382045650e(
    const bf16* in0, const bf16* in1, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row = block;
  Pack<bf16, 8> in0_0[4];
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    const int col = col_u * 128 + thread;
    in0_0[col_u] = load<8>(&in0[row * 4096 + col * 8]);
  }

  // Pass 1 of 2
  Sum<float> sum_0;
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float mul_0 = in0_0[col_u][cv] * in0_0[col_u][cv];
      sum_0.add(mul_0);
    }
  }
  auto* slots_0 = shared_memory<Sum<float>>(0);
  Team<128, 1, 128>::publish(sum_0, slots_0);
  sync_block();
  sum_0 = Team<128, 1, 128>::collect(slots_0, true);

  // Pass 2 of 2
  Pack<bf16, 8> in1_0[4];
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    const int col = col_u * 128 + thread;
    in1_0[col_u] = load<8>(&in1[col * 8]);
  }
  const float mul_1 = sum_0.value * 0.00024414062f;
  const float add_0 = mul_1 + 1e-06f;
  const float rsqrt_0 = rsqrt(add_0);
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    const int col = col_u * 128 + thread;
    float wide_0[8];
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float mul_2 = in0_0[col_u][cv] * rsqrt_0;
      wide_0[cv] = mul_2;
    }
    const auto packed_0 = pack<bf16>(wide_0);
    const auto mul_3 = in1_0[col_u] * packed_0;
    store<8>(&out0[row * 4096 + col * 8], mul_3);
  }
}

}  // namespace fxf
