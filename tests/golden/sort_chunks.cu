namespace fxf {

// Computes: topk
// Schedule: sort
//   row: [32] as 32 blocks
//   col: [1024] as 256 threads x 4 elements
extern "C" __global__ void __launch_bounds__(256) fused_topk_4ab9344d89b6(
    const float* in0, float* out0, i32* out1) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row = block;
  const int col = thread;
  auto* sorted_0 = shared_memory<char>(0);
  Sorter<float, i32, true, 50, 256, 4, false> sorter_0 = {sorted_0, u32(0), u32(thread)};
  const bool inside_0 = row * 256 + col < 8000;
  auto in0_0 = load<4>(&in0[row * 1024 + col * 4], inside_0);
  const i64 position_0 = row;
  const i64 mul_0 = wrapping_mul(position_0, i64(1024));
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) {
    const float where_0 = inside_0 ? in0_0[cv] : lowest<float>();
    const i64 position_1 = col * 4 + cv;
    const i64 add_0 = wrapping_add(mul_0, position_1);
    const i32 cast_0 = convert<i32>(add_0);
    sorter_0.put(cv, where_0, cast_0);
  }
  sorter_0.sort();

  // Along the ranks
  const int rank_thread = thread;
  const bool rank_live = rank_thread < 50;
  const int rank = rank_live ? rank_thread : 49;
  const float value_0 = sorter_0.value(rank);
  const i64 position_2 = sorter_0.position(rank);
  const i32 cast_1 = convert<i32>(position_2);
  if (rank_live) {
    store_one(&out0[row * 50 + rank], value_0);
    store_one(&out1[row * 50 + rank], cast_1);
  }
}

}  // namespace fxf

namespace fxf {

// Computes: topk, softmax
// Schedule: sort
//   row: [] as 1 thread
//   col: [1600] as 512 threads x 4 elements
extern "C" __global__ void __launch_bounds__(512) fused_topk_softmax_9fd0ef755ef0(
    const float* in0, const i32* in1, i64* out0, float* out1) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const bool col_live = thread < 400;
  const int col = col_live ? thread : 399;
  auto* sorted_0 = shared_memory<char>(0);
  Sorter<float, i32, true, 50, 512, 4, false> sorter_0 = {sorted_0, u32(0), u32(thread)};
  auto in0_0 = load<4>(&in0[col * 4]);
  auto in1_0 = load<4>(&in1[col * 4]);
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) sorter_0.put(cv, in0_0[cv], in1_0[cv], col_live);
  sorter_0.sort();

  // Along the ranks
  const int rank_thread = thread;
  const bool rank_live = rank_thread < 50;
  const int rank = rank_live ? rank_thread : 49;
  Max<float> max_0;
  const float value_0 = sorter_0.value(rank);
  if (rank_live) max_0.add(value_0);
  auto* slots_0 = shared_memory<Max<float>>(17408);
  Team<512, 1, 512>::publish(max_0, slots_0);
  sync_block();
  max_0 = Team<512, 1, 512>::collect(slots_0, true);
  Sum<float> sum_0;
  const float sub_0 = value_0 - max_0.value;
  const float exp_0 = fast_exp(sub_0);
  if (rank_live) sum_0.add(exp_0);
  auto* slots_1 = shared_memory<Sum<float>>(17472);
  Team<512, 1, 512>::publish(sum_0, slots_1);
  sync_block();
  sum_0 = Team<512, 1, 512>::collect(slots_1, true);
  const i64 position_0 = sorter_0.position(rank);
  const float reciprocal_0 = 1 / sum_0.value;
  const float mul_0 = exp_0 * reciprocal_0;
  if (rank_live) {
    store_one(&out0[rank], position_0);
    store_one(&out1[rank], mul_0);
  }
}

}  // namespace fxf
