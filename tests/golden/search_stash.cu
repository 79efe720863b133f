namespace fxf {

// Computes: transpose, add, native_layer_norm
// Schedule: search, cluster, stashes, 1 in patches
//   batch: [60] as 60 blocks
//   row: [577] as 10 blocks x 2 unrolled x 32 threads
//   col: [1152] as 5 steps x 4 blocks x 8 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256) fused_add_layer_norm_8db863285c83(
    const bf16* in0, const bf16* in1, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  auto* patch_0 = shared_memory<bf16>(0);
  const int thread = thread_index();
  const int batch_block = block / 40;
  const int row_block = (block / 4) % 10;
  const int col_block = block % 4;
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const int batch = batch_block;
  auto* stash_0 = shared_memory<u32>(9328);

  // Pass 1 of 2
  Welford<float> welford_0[2];
  const int row_block_0 = greatest<int>(0, row_block * 64 - 513);
  #pragma unroll 1
  for (int col_step = 0; col_step * 32 + col_block * 8 < 144; ++col_step) {
    const int col = col_step * 32 + col_block * 8 + col_thread;
    Pack<bf16, 16> kept_0;
    #pragma unroll
    for (int turn = 0; turn < 3; ++turn) {
      const int turn_0 = (turn * 256 + thread) / 9;
      const int turn_1 = (turn * 256 + thread) % 9;
      const int turn_2 = turn_0 % 8;
      const int turn_3 = (turn * 256 + thread) / 72;
      if (turn * 256 + thread < 576 && col_step * 256 + col_block * 64 + turn_0 < 1152) {
        if (turn_2 + 63 >= turn_1 * 8 + row_block_0) {
          fill_piece(&patch_0[turn_0 * 72 + turn_1 * 8 + turn_3 * 8], &in0[batch_block * 664704 + col_step * 147712 + col_block * 36928 + turn_0 * 577 + row_block * 64 + turn_1 * 8 - turn_2]);
        }
      }
    }
    Pack<bf16, 8> in1_0[2];
    #pragma unroll
    for (int row_u = 0; row_u < 2; ++row_u) {
      const bool row_live = row_block * 64 + row_u * 32 + row_thread < 577;
      const int row = row_live ? row_block * 64 + row_u * 32 + row_thread : 576;
      in1_0[row_u] = load<8>(&in1[batch * 664704 + row * 1152 + col * 8]);
    }
    wait_for_copies();
    sync_block();
    #pragma unroll
    for (int row_u = 0; row_u < 2; ++row_u) {
      Pack<bf16, 1> in0_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        in0_0[cv] = read_patch<1>(&patch_0[col_thread * 584 + cv * 73 + row_u * 32 + row_thread]);
      }
      bf16 raw_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) raw_0[cv] = in0_0[cv].raw(0);
      const auto packed_0 = pack_raw(raw_0);
      const auto add_0 = in1_0[row_u] + packed_0;
      float batch_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) batch_0[cv] = add_0[cv];
      welford_0[row_u].add(batch_0);
      put_vector(kept_0, row_u, add_0);
    }
    sync_block();  // the next step overwrites the patches
    write_stash<256>(&stash_0[col_step * 2048], kept_0);
  }
  auto* slots_0 = shared_memory<Welford<float>>(50288);
  #pragma unroll
  for (int row_u = 0; row_u < 2; ++row_u) Team<8, 1, 256, 4>::publish(welford_0[row_u], slots_0 + row_u * 32);
  auto* totals_0 = shared_memory<Welford<float>>(51056);
  sync_cluster();
  Team<8, 1, 256, 4>::add_up<2>(slots_0, totals_0);
  sync_block();
  #pragma unroll
  for (int row_u = 0; row_u < 2; ++row_u) welford_0[row_u] = Team<8, 1, 256, 4>::total(totals_0, row_u);

  // Pass 2 of 2
  #pragma unroll 1
  for (int col_step = 0; col_step * 32 + col_block * 8 < 144; ++col_step) {
    const int col = col_step * 32 + col_block * 8 + col_thread;
    auto kept_1 = read_stash<bf16, 16, 256>(&stash_0[col_step * 2048]);
    #pragma unroll
    for (int row_u = 0; row_u < 2; ++row_u) {
      const bool row_live = row_block * 64 + row_u * 32 + row_thread < 577;
      const int row = row_live ? row_block * 64 + row_u * 32 + row_thread : 576;
      float out0_0[8];
      const float mul_0 = welford_0[row_u].m2 * 0.00086805556f;
      const float add_1 = mul_0 + 1e-05f;
      const float rsqrt_0 = rsqrt(add_1);
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float sub_0 = vector_at<8>(kept_1, row_u)[cv] - welford_0[row_u].mean;
        const float mul_1 = sub_0 * rsqrt_0;
        out0_0[cv] = mul_1;
      }
      if (row_live) store<8>(&out0[batch * 664704 + row * 1152 + col * 8], pack<bf16>(out0_0));
    }
  }

  // No block may exit while another reads its shared memory
  meet_cluster();
}

}  // namespace fxf
