namespace fxf {

// Computes: native_layer_norm
// Schedule: normalization
//   row: [65536] as 16384 blocks x 4 threads
//   col: [768] as 3 unrolled x 32 threads x 8 elements
extern "C" __global__ void __launch_bounds__(128) fused_layer_norm_d2af54f4540a(
    const bf16* in0, const bf16* in1, const bf16* in2, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 32;
  const int col_thread = thread % 32;
  const int row = block * 4 + row_thread;
  Pack<bf16, 8> in0_0[3];
  #pragma unroll
  for (int col_u = 0; col_u < 3; ++col_u) {
    const int col = col_u * 32 + col_thread;
    in0_0[col_u] = load<8>(&in0[row * 768 + col * 8]);
  }

  // Pass 1 of 3
  Sum<float> sum_0;
  #pragma unroll
  for (int col_u = 0; col_u < 3; ++col_u) {
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) sum_0.add(in0_0[col_u][cv]);
  }
  Team<32, 1, 128>::combine(sum_0);

  // Pass 2 of 3
  float kept_0[3][8];
  Sum<float> sum_1;
  const float div_0 = sum_0.value / 768.0f;
  #pragma unroll
  for (int col_u = 0; col_u < 3; ++col_u) {
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float sub_0 = in0_0[col_u][cv] - div_0;
      const float mul_0 = sub_0 * sub_0;
      sum_1.add(mul_0);
      kept_0[col_u][cv] = sub_0;
    }
  }
  Team<32, 1, 128>::combine(sum_1);

  // Pass 3 of 3
  Pack<bf16, 8> in1_0[3];
  Pack<bf16, 8> in2_0[3];
  #pragma unroll
  for (int col_u = 0; col_u < 3; ++col_u) {
    const int col = col_u * 32 + col_thread;
    in1_0[col_u] = load<8>(&in1[col * 8]);
    in2_0[col_u] = load<8>(&in2[col * 8]);
  }
  const float mul_1 = sum_1.value * 0.0013020834f;
  const float add_0 = mul_1 + 1e-05f;
  const float rsqrt_0 = rsqrt(add_0);
  #pragma unroll
  for (int col_u = 0; col_u < 3; ++col_u) {
    const int col = col_u * 32 + col_thread;
    float out0_0[8];
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float mul_2 = kept_0[col_u][cv] * rsqrt_0;
      const float fma_0 = fma(mul_2, in1_0[col_u][cv], in2_0[col_u][cv]);
      out0_0[cv] = fma_0;
    }
    store<8>(&out0[row * 768 + col * 8], pack<bf16>(out0_0));
  }
}

}  // namespace fxf
