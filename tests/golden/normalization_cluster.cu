namespace fxf {

// Computes: softmax
// Schedule: normalization, cluster, staged
//   row: [1024] as 1024 blocks
//   col: [131072] as 4 steps x 8 blocks x 2 unrolled x 256 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256) fused_softmax_498a8b2749b8(
    const bf16* in0, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_block = block / 8;
  const int col_block = block % 8;
  const int row = row_block;
  auto* staged_0 = shared_memory<Pack<bf16, 8>>(0);
  #pragma unroll 1
  for (int col_step = 0; col_step < 4; ++col_step) {
    if (col_step * 4096 + col_block * 512 < 16384) {
      #pragma unroll
      for (int col_u = 0; col_u < 2; ++col_u) {
        const int col = col_step * 4096 + col_block * 512 + col_u * 256 + thread;
        copy_async<8, 8>(&staged_0[col_step * 512 + col_u * 256 + thread], &in0[row * 131072 + col * 8]);
      }
    }
    commit_copies();
  }

  // Pass 1 of 2
  OnlineSoftmax<float> softmax_0;
  #pragma unroll 1
  for (int col_step = 0; col_step * 4096 + col_block * 512 < 16384; ++col_step) {
    wait_for_copy_groups<3>();
    commit_copies();
    Pack<bf16, 8> in0_0[2];
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      in0_0[col_u] = load_shared(&staged_0[col_step * 512 + col_u * 256 + thread]);
    }
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      float batch_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) batch_0[cv] = in0_0[col_u][cv];
      softmax_0.add(batch_0);
    }
  }
  auto* slots_0 = shared_memory<OnlineSoftmax<float>>(32768);
  Team<256, 1, 256, 8>::publish(softmax_0, slots_0);
  auto* totals_0 = shared_memory<OnlineSoftmax<float>>(32832);
  sync_cluster();
  Team<256, 1, 256, 8>::add_up<1>(slots_0, totals_0);
  sync_block();
  softmax_0 = Team<256, 1, 256, 8>::total(totals_0, 0);

  // Pass 2 of 2
  const float sub_1 = softmax_0.max - softmax_0.max;
  const float add_0 = softmax_0.sum + sub_1;
  const float reciprocal_0 = 1 / add_0;
  #pragma unroll 1
  for (int col_step = 0; col_step * 4096 + col_block * 512 < 16384; ++col_step) {
    Pack<bf16, 8> in0_1[2];
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      in0_1[col_u] = load_shared(&staged_0[col_step * 512 + col_u * 256 + thread]);
    }
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      const int col = col_step * 4096 + col_block * 512 + col_u * 256 + thread;
      float out0_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float sub_0 = in0_1[col_u][cv] - softmax_0.max;
        const float exp_0 = fast_exp(sub_0);
        const float mul_0 = exp_0 * reciprocal_0;
        out0_0[cv] = mul_0;
      }
      store<8>(&out0[row * 131072 + col * 8], pack<bf16>(out0_0));
    }
  }

  // No block may exit while another reads its shared memory
  meet_cluster();
}

}  // namespace fxf
