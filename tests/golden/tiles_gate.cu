namespace fxf {

// Computes: mm, silu, mul
// Schedule: tiles, prefetch, fed by TMA, 132 persistent blocks, a ring of 5 steps, bands of 32 tiles
//   batch: [] as 1 thread
//   group: [] as 1 thread
//   row: [4000] as 250 blocks x 4 unrolled x 4 threads
//   col: [5632] as 44 blocks x 2 unrolled x 8 threads x 8 elements
extern "C" __global__ void __launch_bounds__(384, 1) fused_mm_silu_mul_b9d23eb6868b(
    const __grid_constant__ TensorMap map0, const __grid_constant__ TensorMap map1,
    const __grid_constant__ TensorMap map2, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  auto* panels_0 = shared_memory<Panel>(0);
  auto* strips_0 = shared_memory<bf16>(163936);
  auto pipeline = Pipeline<5, 4>(panels_0);
  if (pipeline.is_producer()) {
    if (pipeline.start_producing()) {
      #pragma unroll 1
      for (int tile = block; tile < 1408; tile += 132) {
        const auto place = place_tile<int, 32>(tile, 32, 44);
        const int tile_row = place.row;
        const int tile_column = place.column;
        #pragma unroll 1
        for (int step = 0; step < 32; ++step) {
          pipeline.begin_step(4);
          pipeline.copy(0, map0, 0, tile_row * 128, step * 64);
          pipeline.copy(1, map0, 0, tile_row * 128 + 64, step * 64);
          pipeline.copy(2, map1, 0, tile_column * 128, step * 64);
          pipeline.copy(3, map1, 0, tile_column * 128 + 64, step * 64);
        }
        #pragma unroll 1
        for (int step = 0; step < 32; ++step) {
          pipeline.begin_step(4);
          pipeline.copy(0, map0, 0, tile_row * 128, step * 64);
          pipeline.copy(1, map0, 0, tile_row * 128 + 64, step * 64);
          pipeline.copy(2, map2, 0, tile_column * 128, step * 64);
          pipeline.copy(3, map2, 0, tile_column * 128 + 64, step * 64);
        }
      }
    }
    return;
  }
  pipeline.start_consuming(64);
  const int thread = thread_index() % 32;
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  auto* strip = strips_0 + thread_index() / 32 % 8 * 4224;
  #pragma unroll 1
  for (int tile = block + pipeline.consumer() * 132; tile < 1408; tile += 264) {
    const auto place = place_tile<int, 32>(tile, 32, 44);
    const int tile_row = place.row;
    const int tile_column = place.column;
    pipeline.take_turn();
    Sums<bf16, 2, 2, K_MAJOR, K_MAJOR> sums_0;
    pipeline.multiply(sums_0, 32);
    pipeline.finish(sums_0);
    auto result_0 = rounded<0>(sums_0);
    auto result_1 = rounded<1>(sums_0);
    Sums<bf16, 2, 2, K_MAJOR, K_MAJOR> sums_1;
    pipeline.multiply(sums_1, 32);
    pipeline.pass_turn(64);
    pipeline.finish(sums_1);
    auto result_2 = rounded<0>(sums_1);
    auto result_3 = rounded<1>(sums_1);

    // The epilogue
    #pragma unroll 1
    for (int slab = 0; slab < 2; ++slab) {
      sync_warp();
      result_0.pop_into<264>(strip + 0);
      result_1.pop_into<264>(strip + 64);
      result_2.pop_into<264>(strip + 128);
      result_3.pop_into<264>(strip + 192);
      sync_warp();
      if (tile_row * 8 + slab * 4 + warp_in_group() < 250) {
        const int row_block = tile_row * 8 + slab * 4 + warp_in_group();
        Pack<bf16, 8> strip_0[4][2];
        Pack<bf16, 8> strip_1[4][2];
        #pragma unroll
        for (int row_u = 0; row_u < 4; ++row_u) {
          const int row = row_block * 16 + row_u * 4 + row_thread;
          const int row_0 = row % 16;
          #pragma unroll
          for (int col_u = 0; col_u < 2; ++col_u) {
            const int col = tile_column * 16 + col_u * 8 + col_thread;
            const int col_0 = col % 16;
            strip_0[row_u][col_u] = read_patch<8>(&strip[row_0 * 264 + col_0 * 8]);
            strip_1[row_u][col_u] = read_patch<8>(&strip[row_0 * 264 + col_0 * 8 + 128]);
          }
        }
        #pragma unroll
        for (int row_u = 0; row_u < 4; ++row_u) {
          const int row = row_block * 16 + row_u * 4 + row_thread;
          #pragma unroll
          for (int col_u = 0; col_u < 2; ++col_u) {
            const int col = tile_column * 16 + col_u * 8 + col_thread;
            float wide_0[8];
            #pragma unroll
            for (int cv = 0; cv < 8; ++cv) {
              const float silu_0 = fast_silu(strip_0[row_u][col_u][cv]);
              wide_0[cv] = silu_0;
            }
            const auto packed_0 = pack<bf16>(wide_0);
            const auto mul_0 = packed_0 * strip_1[row_u][col_u];
            store<8>(&out0[row * 5632 + col * 8], mul_0);
          }
        }
      }
    }
  }
}

}  // namespace fxf
