namespace fxf {

// Computes: cumsum
// Schedule: scan
//   row: [4096] as 512 blocks x 8 threads
//   col: [4096] as all steps x 4 unrolled x 32 threads x 4 elements
extern "C" __global__ void __launch_bounds__(256) fused_cumsum_851a0d88f1ab(
    const float* in0, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 32;
  const int col_thread = thread % 32;
  const int row = block * 8 + row_thread;
  Sum<float> carry_0;
  auto* slots_0 = shared_memory<Sum<float>>(0);
  #pragma unroll 1
  for (int col_step = 0; col_step * 128 < 1024; ++col_step) {
    Pack<float, 4> in0_0[4];
    #pragma unroll
    for (int col_u = 0; col_u < 4; ++col_u) {
      const int col = col_step * 128 + col_u * 32 + col_thread;
      in0_0[col_u] = load<4>(&in0[row * 4096 + col * 4]);
    }
    #pragma unroll
    for (int col_u = 0; col_u < 4; ++col_u) {
      const int col = col_step * 128 + col_u * 32 + col_thread;
      float prefix_0[4];
      #pragma unroll
      for (int cv = 0; cv < 4; ++cv) prefix_0[cv] = in0_0[col_u][cv];
      Team<32, 1, 256>::scan(carry_0, prefix_0, slots_0);
      float out0_0[4];
      #pragma unroll
      for (int cv = 0; cv < 4; ++cv) out0_0[cv] = prefix_0[cv];
      store<4>(&out0[row * 4096 + col * 4], pack<float>(out0_0));
    }
  }
}

}  // namespace fxf
