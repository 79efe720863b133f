namespace fxf {

// Computes: mm, gelu_backward, sum
// Schedule: tiles, prefetch, fed by TMA, 132 persistent blocks, a ring of 6 steps
//   batch: [] as 1 thread
//   group: [] as 1 thread
//   row: [8192] as 512 blocks x 4 unrolled x 4 threads
//   col: [4096] as 32 blocks x 2 unrolled x 8 threads x 8 elements
extern "C" __global__ void __launch_bounds__(384, 1) fused_mm_gelu_backward_sum_a6593f72a037(
    const __grid_constant__ TensorMap map0, const __grid_constant__ TensorMap map1, const bf16* in0, bf16* out0,
    float* out1) {
  await_predecessor();
  const int block = block_index();
  auto* panels_0 = shared_memory<Panel>(0);
  auto* strips_0 = shared_memory<bf16>(196720);
  auto pipeline = Pipeline<6, 4>(panels_0);
  if (pipeline.is_producer()) {
    if (pipeline.start_producing()) {
      #pragma unroll 1
      for (int tile = block; tile < 2048; tile += 132) {
        const auto place = place_tile<int, 8>(tile, 64, 32);
        const int tile_row = place.row;
        const int tile_column = place.column;
        #pragma unroll 1
        for (int step = 0; step < 16; ++step) {
          pipeline.begin_step(4);
          pipeline.copy(0, map0, 0, tile_row * 128, step * 64);
          pipeline.copy(1, map0, 0, tile_row * 128 + 64, step * 64);
          pipeline.copy(2, map1, 0, step * 64, tile_column * 128);
          pipeline.copy(3, map1, 0, step * 64, tile_column * 128 + 64);
        }
      }
    }
    return;
  }
  pipeline.start_consuming(16);
  const int thread = thread_index() % 32;
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  auto* strip = strips_0 + thread_index() / 32 % 8 * 2176;
  #pragma unroll 1
  for (int tile = block + pipeline.consumer() * 132; tile < 2048; tile += 264) {
    const auto place = place_tile<int, 8>(tile, 64, 32);
    const int tile_row = place.row;
    const int tile_column = place.column;
    Pack<bf16, 8> next_0[4][2];
    {
      const int row_block = tile_row * 8 + warp_in_group();
      #pragma unroll
      for (int row_u = 0; row_u < 4; ++row_u) {
        const int row = row_block * 16 + row_u * 4 + row_thread;
        #pragma unroll
        for (int col_u = 0; col_u < 2; ++col_u) {
          const int col = tile_column * 16 + col_u * 8 + col_thread;
          next_0[row_u][col_u] = load<8>(&in0[row * 4096 + col * 8]);
        }
      }
    }
    pipeline.take_turn();
    Sums<bf16, 2, 2, K_MAJOR, MN_MAJOR> sums_0;
    pipeline.multiply(sums_0, 16);
    pipeline.pass_turn(16);
    pipeline.finish(sums_0);
    auto result_0 = rounded<0>(sums_0);
    auto result_1 = rounded<1>(sums_0);

    // The epilogue
    #pragma unroll 1
    for (int slab = 0; slab < 2; ++slab) {
      sync_warp();
      result_0.pop_into<136>(strip + 0);
      result_1.pop_into<136>(strip + 64);
      sync_warp();
      {
        const int row_block = tile_row * 8 + slab * 4 + warp_in_group();
        Pack<bf16, 8> in0_0[4][2];
        #pragma unroll
        for (int row_u = 0; row_u < 4; ++row_u) {
          #pragma unroll
          for (int col_u = 0; col_u < 2; ++col_u) in0_0[row_u][col_u] = next_0[row_u][col_u];
        }
        if (slab < 1) {
          const int row_block = tile_row * 8 + slab * 4 + 4 + warp_in_group();
          #pragma unroll
          for (int row_u = 0; row_u < 4; ++row_u) {
            const int row = row_block * 16 + row_u * 4 + row_thread;
            #pragma unroll
            for (int col_u = 0; col_u < 2; ++col_u) {
              const int col = tile_column * 16 + col_u * 8 + col_thread;
              next_0[row_u][col_u] = load<8>(&in0[row * 4096 + col * 8]);
            }
          }
        }
        Sum<float> sum_0[16];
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
              const float gelu_backward_0 = fast_gelu_backward(strip_0[row_u][col_u][cv], in0_0[row_u][col_u][cv]);
              const float rounded_0 = round_to<bf16>(gelu_backward_0);
              sum_0[8 * col_u + cv].add(rounded_0);
              out0_0[cv] = gelu_backward_0;
            }
            store<8>(&out0[row * 4096 + col * 8], pack<bf16>(out0_0));
          }
        }
        #pragma unroll
        for (int col_u = 0; col_u < 2; ++col_u) {
          #pragma unroll
          for (int cv = 0; cv < 8; ++cv) Team<4, 8, 32>::combine(sum_0[8 * col_u + cv]);
        }
        #pragma unroll
        for (int col_u = 0; col_u < 2; ++col_u) {
          const int col = tile_column * 16 + col_u * 8 + col_thread;
          float out1_0[8];
          #pragma unroll
          for (int cv = 0; cv < 8; ++cv) out1_0[cv] = sum_0[8 * col_u + cv].value;
          if (row_thread == 0) store<4>(&out1[row_block * 4096 + col * 8], pack<float>(out1_0));
        }
      }
    }
  }
}

}  // namespace fxf

namespace fxf {

// Computes: mm, gelu_backward, sum
// Schedule: reduction
//   row: [512] as 8 unrolled x 64 threads
//   col: [4096] as 128 blocks x 8 threads x 4 elements
extern "C" __global__ void __launch_bounds__(512, 2) fused_mm_gelu_backward_sum_2ca7c3ce60ea(
    const float* in0, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const int col = block * 8 + col_thread;
  Sum<float> sum_0[4];
  Pack<float, 4> in0_0[8];
  #pragma unroll
  for (int row_u = 0; row_u < 8; ++row_u) {
    const int row = row_u * 64 + row_thread;
    in0_0[row_u] = load<4>(&in0[row * 4096 + col * 4]);
  }
  #pragma unroll
  for (int row_u = 0; row_u < 8; ++row_u) {
    #pragma unroll
    for (int cv = 0; cv < 4; ++cv) sum_0[cv].add(in0_0[row_u][cv]);
  }
  auto* slots_0 = shared_memory<Sum<float>>(0);
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) Team<64, 8, 512>::publish(sum_0[cv], slots_0 + cv * 128);
  auto* totals_0 = shared_memory<Sum<float>>(2048);
  sync_block();
  Team<64, 8, 512>::add_up<4>(slots_0, totals_0);
  sync_block();
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) sum_0[cv] = Team<64, 8, 512>::total(totals_0, cv);
  float out0_0[4];
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) out0_0[cv] = sum_0[cv].value;
  if (row_thread == 0) store<4>(&out0[col * 4], pack<bf16>(out0_0));
}

}  // namespace fxf
