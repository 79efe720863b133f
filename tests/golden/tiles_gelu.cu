namespace fxf {

// Computes: addmm, gelu
// Schedule: tiles, prefetch, fed by TMA, 132 persistent blocks, a ring of 6 steps
//   batch: [] as 1 thread
//   group: [] as 1 thread
//   row: [16384] as 1024 blocks x 4 unrolled x 4 threads
//   col: [3072] as 24 blocks x 2 unrolled x 8 threads x 8 elements
extern "C" __global__ void __launch_bounds__(384, 1) fused_addmm_gelu_a9d4f0ac5abe(
    const __grid_constant__ TensorMap map0, const __grid_constant__ TensorMap map1, const bf16* in0, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  auto* panels_0 = shared_memory<Panel>(0);
  auto* strips_0 = shared_memory<bf16>(196720);
  auto pipeline = Pipeline<6, 4>(panels_0);
  if (pipeline.is_producer()) {
    if (pipeline.start_producing()) {
      #pragma unroll 1
      for (int tile = block; tile < 3072; tile += 132) {
        const auto place = place_tile<int, 8>(tile, 128, 24);
        const int tile_row = place.row;
        const int tile_column = place.column;
        #pragma unroll 1
        for (int step = 0; step < 12; ++step) {
          pipeline.begin_step(4);
          pipeline.copy(0, map0, 0, tile_row * 128, step * 64);
          pipeline.copy(1, map0, 0, tile_row * 128 + 64, step * 64);
          pipeline.copy(2, map1, 0, tile_column * 128, step * 64);
          pipeline.copy(3, map1, 0, tile_column * 128 + 64, step * 64);
        }
      }
    }
    return;
  }
  pipeline.start_consuming(12);
  const int thread = thread_index() % 32;
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  auto* strip = strips_0 + thread_index() / 32 % 8 * 2176;
  #pragma unroll 1
  for (int tile = block + pipeline.consumer() * 132; tile < 3072; tile += 264) {
    const auto place = place_tile<int, 8>(tile, 128, 24);
    const int tile_row = place.row;
    const int tile_column = place.column;
    const auto bias_0 = load_bias(&in0[tile_column * 128], 3072 - tile_column * 128);
    const auto bias_1 = load_bias(&in0[tile_column * 128 + 64], 3008 - tile_column * 128);
    pipeline.take_turn();
    Sums<bf16, 2, 2, K_MAJOR, K_MAJOR> sums_0;
    pipeline.multiply(sums_0, 12);
    pipeline.pass_turn(12);
    pipeline.finish(sums_0);
    auto result_0 = rounded<0>(sums_0, bias_0);
    auto result_1 = rounded<1>(sums_0, bias_1);

    // The epilogue
    #pragma unroll 1
    for (int slab = 0; slab < 2; ++slab) {
      sync_warp();
      result_0.pop_into<136>(strip + 0);
      result_1.pop_into<136>(strip + 64);
      sync_warp();
      {
        const int row_block = tile_row * 8 + slab * 4 + warp_in_group();
        Pack<bf16, 8> strip_0[4][2];
        #pragma unroll
        for (int row_u = 0; row_u < 4; ++row_u) {
          const int row = row_block * 16 + row_u * 4 + row_thread;
          const int row_0 = row % 16;
          #pragma unroll
          for (int col_u = 0; col_u < 2; ++col_u) {
            const int col = tile_column * 16 + col_u * 8 + col_thread;
            const int col_0 = col % 16;
            strip_0[row_u][col_u] = read_patch<8>(&strip[row_0 * 136 + col_0 * 8]);
          }
        }
        #pragma unroll
        for (int row_u = 0; row_u < 4; ++row_u) {
          const int row = row_block * 16 + row_u * 4 + row_thread;
          #pragma unroll
          for (int col_u = 0; col_u < 2; ++col_u) {
            const int col = tile_column * 16 + col_u * 8 + col_thread;
            float out0_0[8];
            #pragma unroll
            for (int cv = 0; cv < 8; ++cv) {
              const float gelu_0 = fast_gelu(strip_0[row_u][col_u][cv]);
              out0_0[cv] = gelu_0;
            }
            store<8>(&out0[row * 3072 + col * 8], pack<bf16>(out0_0));
          }
        }
      }
    }
  }
}

}  // namespace fxf
