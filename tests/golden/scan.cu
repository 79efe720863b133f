namespace fxf {

// Computes: cumsum
// Schedule: scan
//   row: [4096] as 512 blocks x 8 threads
//   col: [4096] as all steps x 4 unrolled x 32 threads
extern "C" __global__ void __launch_bounds__(256) fused_cumsum_659ace1747ed(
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
  for (int col_step = 0; col_step * 128 < 4096; ++col_step) {
    Pack<float, 1> in0_0[4];
    #pragma unroll
    for (int col_u = 0; col_u < 4; ++col_u) {
      const int col = col_step * 128 + col_u * 32 + col_thread;
      in0_0[col_u] = load<1>(&in0[row * 4096 + col]);
    }
    #pragma unroll
    for (int col_u = 0; col_u < 4; ++col_u) {
      const int col = col_step * 128 + col_u * 32 + col_thread;
      const float prefix_0 = Team<32, 1, 256>::scan(carry_0, in0_0[col_u][0], slots_0).value;
      store_one(&out0[row * 4096 + col], prefix_0);
    }
  }
}

}  // namespace fxf
