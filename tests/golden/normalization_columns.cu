namespace fxf {

// Computes: softmax
// Schedule: normalization
//   row: [128] as 8 unrolled x 16 threads
//   col: [65536] as 512 blocks x 16 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256) fused_softmax_0b406d1bc3fa(
    const bf16* in0, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 16;
  const int col_thread = thread % 16;
  const int col = block * 16 + col_thread;
  Pack<bf16, 8> in0_0[8];
  #pragma unroll
  for (int row_u = 0; row_u < 8; ++row_u) {
    const int row = row_u * 16 + row_thread;
    in0_0[row_u] = load<8>(&in0[row * 65536 + col * 8]);
  }

  // Pass 1 of 3
  Max<float> max_0[8];
  #pragma unroll
  for (int row_u = 0; row_u < 8; ++row_u) {
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) max_0[cv].add(in0_0[row_u][cv]);
  }
  auto* slots_0 = shared_memory<Max<float>>(0);
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) Team<16, 16, 256>::publish(max_0[cv], slots_0 + cv * 128);
  auto* totals_0 = shared_memory<Max<float>>(4096);
  sync_block();
  Team<16, 16, 256>::add_up<8>(slots_0, totals_0);
  sync_block();
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) max_0[cv] = Team<16, 16, 256>::total(totals_0, cv);

  // Pass 2 of 3
  float kept_0[8][8];
  Sum<float> sum_0[8];
  #pragma unroll
  for (int row_u = 0; row_u < 8; ++row_u) {
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float sub_0 = in0_0[row_u][cv] - max_0[cv].value;
      const float exp_0 = fast_exp(sub_0);
      sum_0[cv].add(exp_0);
      kept_0[row_u][cv] = exp_0;
    }
  }
  auto* slots_1 = shared_memory<Sum<float>>(4608);
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) Team<16, 16, 256>::publish(sum_0[cv], slots_1 + cv * 128);
  auto* totals_1 = shared_memory<Sum<float>>(8704);
  sync_block();
  Team<16, 16, 256>::add_up<8>(slots_1, totals_1);
  sync_block();
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) sum_0[cv] = Team<16, 16, 256>::total(totals_1, cv);

  // Pass 3 of 3
  float kept_1[8];
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) {
    const float reciprocal_0 = 1 / sum_0[cv].value;
    kept_1[cv] = reciprocal_0;
  }
  #pragma unroll
  for (int row_u = 0; row_u < 8; ++row_u) {
    const int row = row_u * 16 + row_thread;
    float out0_0[8];
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float mul_0 = kept_0[row_u][cv] * kept_1[cv];
      out0_0[cv] = mul_0;
    }
    store<8>(&out0[row * 65536 + col * 8], pack<bf16>(out0_0));
  }
}

}  // namespace fxf
