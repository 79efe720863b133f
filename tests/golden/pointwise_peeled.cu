namespace fxf {

// Computes: mul, add, relu
// Schedule: pointwise
//   row: [8191] as 4096 blocks x 2 threads
//   col: [1001] as 2 unrolled x 64 threads x 8 elements, edges peeled
extern "C" __global__ void __launch_bounds__(128) fused_mul_add_relu_d636f4f62325(
    const bf16* in0, const bf16* in1, const bf16* in2, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 64;
  const int col_thread = thread % 64;
  const bool row_live = block * 2 + row_thread < 8191;
  const int row = row_live ? block * 2 + row_thread : 8190;
  const int row_0 = (-row * 1001) & 7;
  const int col_count = (1001 - row_0) / 8;
  Pack<bf16, 8> in0_0[2];
  Pack<bf16, 8> in1_0[2];
  #pragma unroll
  for (int col_u = 0; col_u < 2; ++col_u) {
    const bool col_live = col_u * 64 + col_thread < col_count;
    const int col = col_live ? col_u * 64 + col_thread : col_count - 1;
    in0_0[col_u] = load<8>(&in0[row * 1001 + col * 8 + row_0]);
    in1_0[col_u] = load<8, 1>(&in1[col * 8 + row_0]);
  }
  auto in2_0 = load<1>(&in2[row]);
  #pragma unroll 1
  for (int e = col_thread; e < 1001 - col_count * 8; e += 64) {
    const int col_edge = e < row_0 ? e : e + col_count * 8;
    auto in0_1 = load<1>(&in0[row * 1001 + col_edge]);
    auto in1_1 = load<1>(&in1[col_edge]);
    const float mul_0 = bf16_mul(in0_1[0], in1_1[0]);
    const float add_0 = bf16_add(mul_0, in2_0[0]);
    const float maximum_0 = maximum(add_0, 0.0f);
    if (row_live) store_one(&out0[row * 1001 + col_edge], maximum_0);
  }
  #pragma unroll
  for (int col_u = 0; col_u < 2; ++col_u) {
    const bool col_live = col_u * 64 + col_thread < col_count;
    const int col = col_live ? col_u * 64 + col_thread : col_count - 1;
    const auto mul_1 = in0_0[col_u] * in1_0[col_u];
    const auto add_1 = mul_1 + splat<bf16, 8>(in2_0[0]);
    const auto maximum_1 = maximum(add_1, splat<bf16, 8>(0.0f));
    if (row_live && col_live) store<8>(&out0[row * 1001 + col * 8 + row_0], maximum_1);
  }
}

}  // namespace fxf
