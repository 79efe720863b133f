namespace fxf {

// Computes: bmm, unsafe_view, add, softmax
// Schedule: tiles, fed by its threads
//   batch: [4096, 3] as 12288 blocks
//   group: [] as 1 thread
//   row: [49] as 4 blocks x 8 unrolled x 2 threads
//   col: [49] as 4 unrolled x 16 threads
extern "C" __global__ void __launch_bounds__(128) fused_bmm_add_softmax_fd333316f0a8(
    const bf16* in0, const bf16* in1, const bf16* in2, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  auto* panels_0 = shared_memory<Panel>(0);
  auto* strips_0 = shared_memory<bf16>(16384);
  const int thread = thread_index() % 32;
  const int row_thread = thread / 16;
  const int col_thread = thread % 16;
  auto* strip = strips_0 + thread_index() / 32 % 4 * 1152;
  const auto place = place_tile<int, 8>(block, 1, 1);
  const int batch_block = place.matrix;
  Sums<bf16, 1, 1, K_MAJOR, K_MAJOR> sums_0;
  copy_panel<8, int>(panels_0 + 0, &in0[batch_block * 1568], 32, 49, 32);
  copy_panel<8, int>(panels_0 + 1, &in1[batch_block * 1568], 32, 49, 32);
  multiply_copied(sums_0, panels_0, false);
  auto result_0 = rounded<0>(sums_0);

  // The epilogue
  sync_warp();
  result_0.pop_into<72>(strip + 0);
  sync_warp();
  if (warp_in_group() < 4) {
    const int row_block = warp_in_group();
    const int batch = batch_block;

    // Pass 1 of 3
    float kept_0[8][4];
    Max<float> max_0[8];
    Pack<bf16, 1> strip_0[8][4];
    Pack<bf16, 1> in2_0[8][4];
    const int batch_0 = batch % 3;
    #pragma unroll
    for (int row_u = 0; row_u < 8; ++row_u) {
      const bool row_live = row_block * 16 + row_u * 2 + row_thread < 49;
      const int row = row_live ? row_block * 16 + row_u * 2 + row_thread : 48;
      const int row_0 = row % 16;
      #pragma unroll
      for (int col_u = 0; col_u < 4; ++col_u) {
        const bool col_live = col_u * 16 + col_thread < 49;
        const int col = col_live ? col_u * 16 + col_thread : 48;
        strip_0[row_u][col_u] = read_patch<1>(&strip[row_0 * 72 + col]);
        in2_0[row_u][col_u] = load<1>(&in2[batch_0 * 2401 + row * 49 + col]);
      }
    }
    #pragma unroll
    for (int row_u = 0; row_u < 8; ++row_u) {
      #pragma unroll
      for (int col_u = 0; col_u < 4; ++col_u) {
        const bool col_live = col_u * 16 + col_thread < 49;
        const float add_0 = bf16_add(strip_0[row_u][col_u][0], in2_0[row_u][col_u][0]);
        if (col_live) max_0[row_u].add(add_0);
        kept_0[row_u][col_u] = add_0;
      }
    }
    #pragma unroll
    for (int row_u = 0; row_u < 8; ++row_u) Team<16, 1, 32>::combine(max_0[row_u]);

    // Pass 2 of 3
    float kept_1[8][4];
    Sum<float> sum_0[8];
    #pragma unroll
    for (int row_u = 0; row_u < 8; ++row_u) {
      #pragma unroll
      for (int col_u = 0; col_u < 4; ++col_u) {
        const bool col_live = col_u * 16 + col_thread < 49;
        const float sub_0 = kept_0[row_u][col_u] - max_0[row_u].value;
        const float exp_0 = fast_exp(sub_0);
        if (col_live) sum_0[row_u].add(exp_0);
        kept_1[row_u][col_u] = exp_0;
      }
    }
    #pragma unroll
    for (int row_u = 0; row_u < 8; ++row_u) Team<16, 1, 32>::combine(sum_0[row_u]);

    // Pass 3 of 3
    #pragma unroll
    for (int row_u = 0; row_u < 8; ++row_u) {
      const bool row_live = row_block * 16 + row_u * 2 + row_thread < 49;
      const int row = row_live ? row_block * 16 + row_u * 2 + row_thread : 48;
      const float reciprocal_0 = 1 / sum_0[row_u].value;
      #pragma unroll
      for (int col_u = 0; col_u < 4; ++col_u) {
        const bool col_live = col_u * 16 + col_thread < 49;
        const int col = col_live ? col_u * 16 + col_thread : 48;
        const float mul_0 = kept_1[row_u][col_u] * reciprocal_0;
        if (row_live && col_live) store_one(&out0[batch * 2401 + row * 49 + col], mul_0);
      }
    }
  }
}

}  // namespace fxf
