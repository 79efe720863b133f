namespace fxf {

// Computes: softmax, transpose
// Schedule: search, 2 in patches
//   batch: [4096] as 4096 blocks
//   row: [197] as 25 unrolled x 8 threads
//   col: [49] as 64 threads
extern "C" __global__ void __launch_bounds__(512) fused_softmax_a1652525b5bf(
    const bf16* in0, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  auto* patch_0 = shared_memory<bf16>(0);
  auto* patch_1 = shared_memory<bf16>(19328);
  const int thread = thread_index();
  assume(thread_index() < 512);
  const int row_thread = thread / 64;
  const int col_thread = thread % 64;
  const bool col_live = col_thread < 49;
  const int batch_block_0 = (block * 5) % 8;
  #pragma unroll
  for (int turn = 0; turn < 3; ++turn) {
    if (turn * 512 + thread < 1208) {
      if (batch_block_0 + 9652 >= turn * 4096 + thread * 8) {
        fill_piece(&patch_0[turn * 4096 + thread * 8], &in0[block * 9653 + turn * 4096 + thread * 8 - batch_block_0]);
      }
    }
  }
  wait_for_copies();
  Pack<bf16, 1> in0_0[25];
  sync_block();
  #pragma unroll
  for (int row_u = 0; row_u < 25; ++row_u) {
    const bool row_live = row_u * 8 + row_thread < 197;
    in0_0[row_u] = read_patch<1>(&patch_0[col_thread * 197 + row_u * 8 + batch_block_0 + row_thread], row_live && col_live);
  }

  // Pass 1 of 3
  Max<float> max_0;
  #pragma unroll
  for (int row_u = 0; row_u < 25; ++row_u) {
    const bool row_live = row_u * 8 + row_thread < 197;
    if (row_live) max_0.add(in0_0[row_u][0]);
  }
  auto* slots_0 = shared_memory<Max<float>>(38656);
  Team<8, 64, 512>::publish(max_0, slots_0);
  sync_block();
  max_0 = Team<8, 64, 512>::collect(slots_0, true);

  // Pass 2 of 3
  float kept_0[25];
  Sum<float> sum_0;
  #pragma unroll
  for (int row_u = 0; row_u < 25; ++row_u) {
    const bool row_live = row_u * 8 + row_thread < 197;
    const float sub_0 = in0_0[row_u][0] - max_0.value;
    const float exp_0 = fast_exp(sub_0);
    if (row_live) sum_0.add(exp_0);
    kept_0[row_u] = exp_0;
  }
  auto* slots_1 = shared_memory<Sum<float>>(40704);
  Team<8, 64, 512>::publish(sum_0, slots_1);
  sync_block();
  sum_0 = Team<8, 64, 512>::collect(slots_1, true);

  // Pass 3 of 3
  const float reciprocal_0 = 1 / sum_0.value;
  #pragma unroll
  for (int row_u = 0; row_u < 25; ++row_u) {
    const bool row_live = row_u * 8 + row_thread < 197;
    const float mul_0 = kept_0[row_u] * reciprocal_0;
    if (row_live && col_live) {
      write_patch<1>(&patch_1[row_u * 392 + row_thread * 49 + batch_block_0 + col_thread], pack<bf16>({mul_0}));
    }
  }
  sync_block();
  #pragma unroll
  for (int turn = 0; turn < 3; ++turn) {
    if (turn * 512 + thread < 1208) {
      if (turn * 4096 + thread * 8 >= batch_block_0 && batch_block_0 + 9645 >= turn * 4096 + thread * 8) {
        drain_piece(&out0[block * 9653 + turn * 4096 + thread * 8 - batch_block_0], &patch_1[turn * 4096 + thread * 8]);
      }
    }
  }
  #pragma unroll
  for (int turn = 0; turn < 1; ++turn) {
    if (thread < 16) drain_edge(&out0[block * 9653], &patch_1[batch_block_0], batch_block_0, 0, 9653, thread);
  }
}

}  // namespace fxf
