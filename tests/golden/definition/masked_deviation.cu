namespace fxf {

// Computes: where, sum, div, sub, pow, sqrt
// Schedule: normalization
//   row: [] as 4 threads
//   col: [5 * a0_size0, 5] as 32 threads x 4 elements, edges peeled
extern "C" __global__ void __launch_bounds__(128, 6) fused_where_sum_div_sub_d2c9bb645a0b(
    const bool* in0, const float* in1, const float* in2, const i64* in3, float* out0, int size0, int size1,
    int size2, int size3) {
  wait_for_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 32;
  const int col_thread = thread % 32;
  const bool row_live = row_thread < 1;
  const bool col_live = col_thread + 1 < size0;
  const int col = col_live ? col_thread : size1;
  Pack<bool, 1> in0_0[4];
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) {
    const int cv_0 = (col * 4 + cv) / 5;
    in0_0[cv] = load<1>(&in0[cv_0]);
  }
  auto in1_0 = load<4>(&in1[col * 4]);

  // Pass 1 of 2
  Sum<float> sum_0;
  auto in2_0 = load<1>(&in2[0]);
  #pragma unroll 1
  for (int e = col_thread; e < size2; e += 32) {
    const int col_edge = e + size3;
    const int col_edge_0 = col_edge / 5;
    auto in0_1 = load<1>(&in0[col_edge_0]);
    auto in1_1 = load<1>(&in1[col_edge]);
    const float where_0 = in0_1[0] ? in1_1[0] : in2_0[0];
    sum_0.add(where_0);
  }
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) {
    const float where_1 = in0_0[cv][0] ? in1_0[cv] : in2_0[0];
    if (col_live) sum_0.add(where_1);
  }
  Team<32, 1, 128>::combine(sum_0);

  // Pass 2 of 2
  Sum<float> sum_1;
  auto in3_0 = load<1>(&in3[0]);
  const float cast_0 = convert<float>(in3_0[0]);
  const float div_0 = sum_0.value / cast_0;
  #pragma unroll 1
  for (int e = col_thread; e < size2; e += 32) {
    const int col_edge = e + size3;
    const int col_edge_1 = col_edge / 5;
    auto in0_2 = load<1>(&in0[col_edge_1]);
    auto in1_2 = load<1>(&in1[col_edge]);
    const float sub_0 = in1_2[0] - div_0;
    const float mul_0 = sub_0 * sub_0;
    const float where_2 = in0_2[0] ? mul_0 : in2_0[0];
    sum_1.add(where_2);
  }
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) {
    const float sub_1 = in1_0[cv] - div_0;
    const float mul_1 = sub_1 * sub_1;
    const float where_3 = in0_0[cv][0] ? mul_1 : in2_0[0];
    if (col_live) sum_1.add(where_3);
  }
  Team<32, 1, 128>::combine(sum_1);
  const float sqrt_0 = sqrt(sum_1.value);
  if (row_live && col_thread == 0) store_one(&out0[0], sqrt_0);
}

}  // namespace fxf
