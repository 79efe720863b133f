namespace fxf {

// Computes: transpose, add, native_layer_norm
// Schedule: search, stashes, 1 in patches
//   batch: [60] as 60 blocks
//   row: [577] as 19 blocks x 32 threads
//   col: [1152] as 3 steps x 6 unrolled x 8 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256) fused_add_layer_norm_53e45100d08e(
    const bf16* in0, const bf16* in1, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  auto* patch_0 = shared_memory<bf16>(0);
  auto* stash_0 = shared_memory<u32>(31472);
  const int thread = thread_index();
  const int batch_block = block / 19;
  const int row_block = block % 19;
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const int batch = batch_block;
  const bool row_live = row_block * 32 + row_thread < 577;
  const int row = row_live ? row_block * 32 + row_thread : 576;

  // Pass 1 of 2
  Welford<float> welford_0;
  const int row_block_0 = greatest<int>(0, row_block * 32 - 545);
  #pragma unroll 1
  for (int col_step = 0; col_step * 48 < 144; ++col_step) {
    float kept_0[48];
    #pragma unroll
    for (int turn = 0; turn < 8; ++turn) {
      const int turn_0 = (turn * 256 + thread) / 5;
      const int turn_1 = (turn * 256 + thread) % 5;
      const int turn_2 = turn_0 % 8;
      const int turn_3 = (turn * 256 + thread) / 40;
      if (turn * 256 + thread < 1920 && col_step * 384 + turn_0 < 1152) {
        if (turn_2 + 31 >= turn_1 * 8 + row_block_0) {
          fill_piece(&patch_0[turn_0 * 40 + turn_1 * 8 + turn_3 * 8], &in0[batch_block * 664704 + col_step * 221568 + turn_0 * 577 + row_block * 32 + turn_1 * 8 - turn_2]);
        }
      }
    }
    Pack<bf16, 8> in1_0[6];
    #pragma unroll
    for (int col_u = 0; col_u < 6; ++col_u) {
      const int col = col_step * 48 + col_u * 8 + col_thread;
      in1_0[col_u] = load<8>(&in1[batch * 664704 + row * 1152 + col * 8]);
    }
    wait_for_copies();
    sync_block();
    #pragma unroll
    for (int col_u = 0; col_u < 6; ++col_u) {
      Pack<bf16, 1> in0_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        in0_0[cv] = read_patch<1>(&patch_0[col_u * 2624 + col_thread * 328 + cv * 41 + row_thread]);
      }
      float batch_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float add_0 = bf16_add(in1_0[col_u][cv], in0_0[cv][0]);
        batch_0[cv] = add_0;
        kept_0[8 * col_u + cv] = add_0;
      }
      welford_0.add(batch_0);
    }
    sync_block();  // the next step overwrites the patches
    write_stash<256>(&stash_0[col_step * 6144], repack<bf16>(kept_0));
  }
  Team<8, 1, 256>::combine(welford_0);

  // Pass 2 of 2
  const float mul_0 = welford_0.m2 * 0.00086805556f;
  const float add_1 = mul_0 + 1e-05f;
  const float rsqrt_0 = rsqrt(add_1);
  #pragma unroll 1
  for (int col_step = 0; col_step * 48 < 144; ++col_step) {
    auto kept_1 = read_stash<bf16, 48, 256>(&stash_0[col_step * 6144]);
    #pragma unroll
    for (int col_u = 0; col_u < 6; ++col_u) {
      const int col = col_step * 48 + col_u * 8 + col_thread;
      float out0_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float sub_0 = kept_1[8 * col_u + cv] - welford_0.mean;
        const float mul_1 = sub_0 * rsqrt_0;
        out0_0[cv] = mul_1;
      }
      if (row_live) store<8>(&out0[batch * 664704 + row * 1152 + col * 8], pack<bf16>(out0_0));
    }
  }
}

}  // namespace fxf
