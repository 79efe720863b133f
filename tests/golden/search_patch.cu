namespace fxf {

// Computes: softmax, transpose
// Schedule: search, 2 in patches
//   batch: [4096] as 4096 blocks
//   row: [49] as 64 threads
//   col: [197] as 50 unrolled x 4 threads
extern "C" __global__ void __launch_bounds__(256) fused_softmax_36644db96938(
    const bf16* in0, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  auto* patch_0 = shared_memory<bf16>(0);
  auto* patch_1 = shared_memory<bf16>(19328);
  const int thread = thread_index();
  assume(thread_index() < 256);
  const int row_thread = thread / 4;
  const int col_thread = thread % 4;
  const bool row_live = row_thread < 49;
  const int batch_block_0 = (block * 5) % 8;
  #pragma unroll
  for (int turn = 0; turn < 5; ++turn) {
    if (turn * 256 + thread < 1208) {
      if (batch_block_0 + 9652 >= turn * 2048 + thread * 8) {
        fill_piece(&patch_0[turn * 2048 + thread * 8], &in0[block * 9653 + turn * 2048 + thread * 8 - batch_block_0]);
      }
    }
  }
  wait_for_copies();
  Pack<bf16, 1> in0_0[50];
  sync_block();
  #pragma unroll
  for (int col_u = 0; col_u < 50; ++col_u) {
    const bool col_live = col_u * 4 + col_thread < 197;
    in0_0[col_u] = read_patch<1>(&patch_0[row_thread * 197 + col_u * 4 + batch_block_0 + col_thread], row_live && col_live);
  }

  // Pass 1 of 3
  Max<float> max_0;
  #pragma unroll
  for (int col_u = 0; col_u < 50; ++col_u) {
    const bool col_live = col_u * 4 + col_thread < 197;
    if (col_live) max_0.add(in0_0[col_u][0]);
  }
  Team<4, 1, 256>::combine(max_0);

  // Pass 2 of 3
  float kept_0[50];
  Sum<float> sum_0;
  #pragma unroll
  for (int col_u = 0; col_u < 50; ++col_u) {
    const bool col_live = col_u * 4 + col_thread < 197;
    const float sub_0 = in0_0[col_u][0] - max_0.value;
    const float exp_0 = fast_exp(sub_0);
    if (col_live) sum_0.add(exp_0);
    kept_0[col_u] = exp_0;
  }
  Team<4, 1, 256>::combine(sum_0);

  // Pass 3 of 3
  const float reciprocal_0 = 1 / sum_0.value;
  #pragma unroll
  for (int col_u = 0; col_u < 50; ++col_u) {
    const bool col_live = col_u * 4 + col_thread < 197;
    const float mul_0 = kept_0[col_u] * reciprocal_0;
    if (row_live && col_live) {
      write_patch<1>(&patch_1[col_u * 196 + col_thread * 49 + batch_block_0 + row_thread], pack<bf16>({mul_0}));
    }
  }
  sync_block();
  #pragma unroll
  for (int turn = 0; turn < 5; ++turn) {
    if (turn * 256 + thread < 1208) {
      if (turn * 2048 + thread * 8 >= batch_block_0 && batch_block_0 + 9645 >= turn * 2048 + thread * 8) {
        drain_piece(&out0[block * 9653 + turn * 2048 + thread * 8 - batch_block_0], &patch_1[turn * 2048 + thread * 8]);
      }
    }
  }
  #pragma unroll
  for (int turn = 0; turn < 1; ++turn) {
    if (thread < 16) drain_edge(&out0[block * 9653], &patch_1[batch_block_0], batch_block_0, 0, 9653, thread);
  }
}

}  // namespace fxf
