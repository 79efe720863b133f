namespace fxf {

// Computes: softmax, topk, sum, div
// Schedule: sort
//   row: [16384] as 1024 blocks x 16 threads
//   col: [128] as 4 unrolled x 8 threads x 4 elements
extern "C" __global__ void __launch_bounds__(128) fused_softmax_topk_sum_div_21fccd30f19b(
    const float* in0, i64* out0, float* out1) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const int row = block * 16 + row_thread;

  // Pass 1 of 3
  Max<float> max_0;
  Pack<float, 4> in0_0[4];
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    const int col = col_u * 8 + col_thread;
    in0_0[col_u] = load<4>(&in0[row * 128 + col * 4]);
  }
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    #pragma unroll
    for (int cv = 0; cv < 4; ++cv) max_0.add(in0_0[col_u][cv]);
  }
  Team<8, 1, 128>::combine(max_0);

  // Pass 2 of 3
  float kept_0[4][4];
  Sum<float> sum_0;
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    #pragma unroll
    for (int cv = 0; cv < 4; ++cv) {
      const float sub_0 = in0_0[col_u][cv] - max_0.value;
      const float exp_0 = fast_exp(sub_0);
      sum_0.add(exp_0);
      kept_0[col_u][cv] = exp_0;
    }
  }
  Team<8, 1, 128>::combine(sum_0);

  // Pass 3 of 3
  auto* sorted_0 = shared_memory<char>(0);
  Sorter<float, i32, true, 8, 8, 16, false> sorter_0 = {sorted_0, u32(row_thread), u32(col_thread)};
  const float reciprocal_0 = 1 / sum_0.value;
  #pragma unroll
  for (int col_u = 0; col_u < 4; ++col_u) {
    const int col = col_u * 8 + col_thread;
    #pragma unroll
    for (int cv = 0; cv < 4; ++cv) {
      const float mul_0 = kept_0[col_u][cv] * reciprocal_0;
      const i64 position_0 = col * 4 + cv;
      const i32 cast_0 = convert<i32>(position_0);
      sorter_0.put(col_u * 4 + cv, mul_0, cast_0);
    }
  }
  sorter_0.sort();

  // Along the ranks
  const int rank_thread = col_thread;
  const int rank = rank_thread;
  Sum<float> sum_1;
  const float value_0 = sorter_0.value(rank);
  sum_1.add(value_0);
  Team<8, 1, 128>::combine(sum_1);
  const i64 position_1 = sorter_0.position(rank);
  const float div_0 = value_0 / sum_1.value;
  store_one(&out0[row * 8 + rank], position_1);
  store_one(&out1[row * 8 + rank], div_0);
}

}  // namespace fxf
