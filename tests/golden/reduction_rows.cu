namespace fxf {

// Computes: argmax
// Schedule: reduction
//   row: [4096] as 2048 blocks x 2 threads
//   col: [32000] as all steps x 4 unrolled x 128 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256, 4) fused_argmax_15c3cb4af65f(
    const bf16* in0, i64* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 128;
  const int col_thread = thread % 128;
  const int row = block * 2 + row_thread;
  ArgMax<float, int> argmax_0;
  #pragma unroll 1
  for (int col_step = 0; col_step * 512 < 4000; ++col_step) {
    Pack<bf16, 8> in0_0[4];
    #pragma unroll
    for (int col_u = 0; col_u < 4; ++col_u) {
      const bool col_live = col_step * 512 + col_u * 128 + col_thread < 4000;
      const int col = col_live ? col_step * 512 + col_u * 128 + col_thread : 3999;
      in0_0[col_u] = load<8>(&in0[row * 32000 + col * 8]);
    }
    #pragma unroll
    for (int col_u = 0; col_u < 4; ++col_u) {
      const bool col_live = col_step * 512 + col_u * 128 + col_thread < 4000;
      const int col = col_live ? col_step * 512 + col_u * 128 + col_thread : 3999;
      float batch_0[8];
      int batch_1[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const i64 position_0 = col * 8 + cv;
        batch_0[cv] = in0_0[col_u][cv];
        batch_1[cv] = position_0;
      }
      if (col_live) argmax_0.add(batch_0, batch_1);
    }
  }
  auto* slots_0 = shared_memory<ArgMax<float, int>>(0);
  Team<128, 1, 256>::publish(argmax_0, slots_0);
  sync_block();
  argmax_0 = Team<128, 1, 256>::collect(slots_0, false);
  if (col_thread == 0) store_one(&out0[row], i64(argmax_0.position));
}

}  // namespace fxf
