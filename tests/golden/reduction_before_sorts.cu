namespace fxf {

// Computes: topk
// Schedule: reduction
//   row: [64, 2344] as 1172 blocks x 128 threads
//   col: [64] as 4 unrolled x 2 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256, 4) fused_topk_c9ab3f73f1eb(
    const bf16* in0, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 2;
  const int col_thread = thread % 2;
  const int row = block * 128 + row_thread;
  Max<float> max_0;
  Pack<bf16, 8> in0_0[4];
  const int row_0 = row % 2344;
  const int row_1 = row / 2344;
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    const int col = col_u * 2 + col_thread;
    const bool inside_0 = row_0 * 8 + col < 18750;
    in0_0[col_u] = load<8>(&in0[row_1 * 150000 + row_0 * 64 + col * 8], inside_0);
  }
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    const int col = col_u * 2 + col_thread;
    const bool inside_1 = row_0 * 8 + col < 18750;
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float where_0 = inside_1 ? in0_0[col_u][cv] : lowest<float>();
      max_0.add(where_0);
    }
  }
  Team<2, 1, 256>::combine(max_0);
  if (col_thread == 0) store_one(&out0[row], max_0.value);
}

}  // namespace fxf

namespace fxf {

// Computes: topk
// Schedule: sort
//   row: [64] as 64 blocks
//   col: [2344] as 2 unrolled x 512 threads x 4 elements
extern "C" __global__ void __launch_bounds__(512) fused_topk_8088d6ba04d3(
    const float* in0, float* out0, i32* out1) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row = block;
  auto* sorted_0 = shared_memory<char>(0);
  Sorter<float, i32, true, 50, 512, 8, false> sorter_0 = {sorted_0, u32(0), u32(thread)};
  Pack<float, 4> in0_0[2];
  #pragma unroll
  for (int col_u = 0; col_u < 2; ++col_u) {
    const bool col_live = col_u * 512 + thread < 586;
    const int col = col_live ? col_u * 512 + thread : 585;
    in0_0[col_u] = load<4>(&in0[row * 2344 + col * 4]);
  }
  #pragma unroll
  for (int col_u = 0; col_u < 2; ++col_u) {
    const bool col_live = col_u * 512 + thread < 586;
    const int col = col_live ? col_u * 512 + thread : 585;
    #pragma unroll
    for (int cv = 0; cv < 4; ++cv) {
      const i64 position_0 = col * 4 + cv;
      const i32 cast_0 = convert<i32>(position_0);
      sorter_0.put(col_u * 4 + cv, in0_0[col_u][cv], cast_0, col_live);
    }
  }
  sorter_0.sort();

  // Along the ranks
  const int rank_thread = thread;
  const bool rank_live = rank_thread < 50;
  const int rank = rank_live ? rank_thread : 49;
  const float value_0 = sorter_0.value(rank);
  const i64 position_1 = sorter_0.position(rank);
  const i32 cast_1 = convert<i32>(position_1);
  if (rank_live) {
    store_one(&out0[row * 50 + rank], value_0);
    store_one(&out1[row * 50 + rank], cast_1);
  }
}

}  // namespace fxf

namespace fxf {

// Computes: topk, softmax
// Schedule: sort
//   row: [64] as 64 blocks
//   col: [50, 64] as 512 threads x 8 elements
extern "C" __global__ void __launch_bounds__(512) fused_topk_softmax_9669e9e42dac(
    const i32* in0, const bf16* in1, i64* out0, bf16* out1) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row = block;
  const bool col_live = thread < 400;
  const int col = col_live ? thread : 399;
  auto* sorted_0 = shared_memory<char>(0);
  Sorter<float, i32, true, 50, 512, 8, false> sorter_0 = {sorted_0, u32(0), u32(thread)};
  const int col_0 = col / 8;
  auto in0_0 = load<1>(&in0[row * 50 + col_0]);
  const i64 cast_0 = convert<i64>(in0_0[0]);
  const int index_0 = checked_index(cast_0, 2344);
  const int col_1 = col % 8;
  const bool inside_0 = index_0 * 8 + col_1 < 18750;
  auto in1_0 = load<8>(&in1[row * 150000 + index_0 * 64 + col_1 * 8], inside_0);
  const i64 mul_0 = wrapping_mul(cast_0, i64(64));
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) {
    const float where_0 = inside_0 ? in1_0[cv] : lowest<float>();
    const i64 position_0 = col_1 * 8 + cv;
    const i64 add_0 = wrapping_add(mul_0, position_0);
    const i32 cast_1 = convert<i32>(add_0);
    sorter_0.put(cv, where_0, cast_1, col_live);
  }
  sorter_0.sort();

  // Along the ranks
  const int rank_thread = thread;
  const bool rank_live = rank_thread < 50;
  const int rank = rank_live ? rank_thread : 49;
  Max<float> max_0;
  const float value_0 = sorter_0.value(rank);
  const float rounded_0 = round_to<bf16>(value_0);
  if (rank_live) max_0.add(rounded_0);
  auto* slots_0 = shared_memory<Max<float>>(34816);
  Team<512, 1, 512>::publish(max_0, slots_0);
  sync_block();
  max_0 = Team<512, 1, 512>::collect(slots_0, true);
  Sum<float> sum_0;
  const float sub_0 = rounded_0 - max_0.value;
  const float exp_0 = fast_exp(sub_0);
  if (rank_live) sum_0.add(exp_0);
  auto* slots_1 = shared_memory<Sum<float>>(34880);
  Team<512, 1, 512>::publish(sum_0, slots_1);
  sync_block();
  sum_0 = Team<512, 1, 512>::collect(slots_1, true);
  const i64 position_1 = sorter_0.position(rank);
  const float reciprocal_0 = 1 / sum_0.value;
  const float mul_1 = exp_0 * reciprocal_0;
  if (rank_live) {
    store_one(&out0[row * 50 + rank], position_1);
    store_one(&out1[row * 50 + rank], mul_1);
  }
}

}  // namespace fxf
