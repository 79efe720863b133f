namespace fxf {

// Computes: bmm, unsafe_view, add, softmax
// Schedule: tiles, fed by its threads
//   batch: [4096, 3] as 12288 blocks
//   group: [] as 1 thread
//   row: [49] as 4 blocks x 8 unrolled x 2 threads
//   col: [49] as 4 unrolled x 16 threads
extern "C" __global__ void __launch_bounds__(128) fused_bmm_add_softmax_72fe66f0c32a(
    const bf16* in0, const bf16* in1, const bf16* in2, bf16* out0, float* out1, float* out2) {
  await_predecessor();
  const int block = block_index();
  auto* panels_0 = shared_memory<Panel>(0);
  auto* strips_0 = shared_memory<bf16>(16384);
  const int thread = thread_index() % 32;
  const int row_thread = thread / 16;
  const int col_thread = thread % 16;
  auto* strip = strips_0 + thread_index() / 32 % 4 * 1152;
  const auto place = place_tile<int>(block, 1, 1);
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
    OnlineSoftmax<float> softmax_0[8];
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
      const bool row_live = row_block * 16 + row_u * 2 + row_thread < 49;
      const int row = row_live ? row_block * 16 + row_u * 2 + row_thread : 48;
      #pragma unroll
      for (int col_u = 0; col_u < 4; ++col_u) {
        const bool col_live = col_u * 16 + col_thread < 49;
        const int col = col_live ? col_u * 16 + col_thread : 48;
        const float add_0 = bf16_add(strip_0[row_u][col_u][0], in2_0[row_u][col_u][0]);
        if (col_live) softmax_0[row_u].add(add_0);
        if (row_live && col_live) {
          store<1>(&out0[batch * 2401 + row * 49 + col], repack<bf16>({strip_0[row_u][col_u][0]}));
        }
      }
    }
    #pragma unroll
    for (int row_u = 0; row_u < 8; ++row_u) Team<16, 1, 32>::combine(softmax_0[row_u]);
    #pragma unroll
    for (int row_u = 0; row_u < 8; ++row_u) {
      const bool row_live = row_block * 16 + row_u * 2 + row_thread < 49;
      const int row = row_live ? row_block * 16 + row_u * 2 + row_thread : 48;
      const float sub_0 = softmax_0[row_u].max - softmax_0[row_u].max;
      const float add_1 = softmax_0[row_u].sum + sub_0;
      const float reciprocal_0 = 1 / add_1;
      if (row_live && col_thread == 0) {
        store_one(&out1[batch * 49 + row], softmax_0[row_u].max);
        store_one(&out2[batch * 49 + row], reciprocal_0);
      }
    }
  }
}

}  // namespace fxf

namespace fxf {

// Computes: unsafe_view, add, softmax
// Schedule: pointwise
//   item: [4096, 147, 49] as 14406 blocks x 2 unrolled x 128 threads x 8 elements
extern "C" __global__ void __launch_bounds__(128) fused_add_softmax_70b024c4e29f(
    const bf16* in0, const bf16* in1, const float* in2, const float* in3, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  Pack<bf16, 8> in0_0[2];
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    in0_0[item_u] = load<8>(&in0[item * 8]);
  }
  Pack<bf16, 1> in1_0[2][8];
  Pack<float, 1> in2_0[2][8];
  Pack<float, 1> in3_0[2][8];
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    #pragma unroll
    for (int iv = 0; iv < 8; ++iv) {
      const int iv_0 = (item * 8 + iv) % 7203;
      in1_0[item_u][iv] = load<1>(&in1[iv_0]);
      const int iv_1 = (item * 8 + iv) / 49;
      in2_0[item_u][iv] = load<1>(&in2[iv_1]);
      in3_0[item_u][iv] = load<1>(&in3[iv_1]);
    }
  }
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    float out0_0[8];
    #pragma unroll
    for (int iv = 0; iv < 8; ++iv) {
      const float add_0 = bf16_add(in0_0[item_u][iv], in1_0[item_u][iv][0]);
      const float sub_0 = add_0 - in2_0[item_u][iv][0];
      const float exp_0 = fast_exp(sub_0);
      const float mul_0 = exp_0 * in3_0[item_u][iv][0];
      out0_0[iv] = mul_0;
    }
    store<8>(&out0[item * 8], pack<bf16>(out0_0));
  }
}

}  // namespace fxf
