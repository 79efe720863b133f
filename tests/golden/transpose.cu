namespace fxf {

// Computes: t, add
// Schedule: transpose
//   batch: [] as 1 thread
//   row: [4096] as 64 blocks x 32 threads x 2 elements
//   col: [2048] as 32 blocks x 8 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256) fused_add_ba561a95754f(
    const bf16* in0, const bf16* in1, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_block = block / 32;
  const int col_block = block % 32;
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const int row = row_block * 32 + row_thread;
  const int col = col_block * 8 + col_thread;
  Pack<bf16, 8> in0_0[2];
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) in0_0[rv] = load<8>(&in0[row * 4096 + rv * 2048 + col * 8]);
  Pack<bf16, 2> in1_0[8];
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) in1_0[cv] = load<2>(&in1[col * 32768 + cv * 4096 + row * 2]);
  float out0_0[2][8];
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float add_0 = bf16_add(in0_0[rv][cv], in1_0[cv][rv]);
      out0_0[rv][cv] = add_0;
    }
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) store<8>(&out0[row * 4096 + rv * 2048 + col * 8], repack<bf16>(out0_0[rv]));
}

}  // namespace fxf
