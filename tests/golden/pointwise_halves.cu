namespace fxf {

// Computes: split, mul, neg, cat, add
// Schedule: pointwise
//   item: [32, 2048, 64] as 4096 blocks x 128 threads x 8 elements
extern "C" __global__ void __launch_bounds__(128) fused_mul_neg_cat_add_911a26cda6eb(
    const bf16* in0, const bf16* in1, const bf16* in2, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int item = block * 128 + thread;
  const int item_0 = item / 8;
  const int item_1 = item % 8;
  auto in0_0 = load<8>(&in0[item_0 * 128 + item_1 * 8]);
  const int item_2 = item_0 % 2048;
  auto in1_0 = load<8>(&in1[item_2 * 128 + item_1 * 8]);
  auto in0_1 = load<8>(&in0[item_0 * 128 + item_1 * 8 + 64]);
  auto in2_0 = load<8>(&in2[item_2 * 128 + item_1 * 8]);
  auto in1_1 = load<8>(&in1[item_2 * 128 + item_1 * 8 + 64]);
  auto in2_1 = load<8>(&in2[item_2 * 128 + item_1 * 8 + 64]);
  float out0_0[8];
  float out0_1[8];
  #pragma unroll
  for (int iv = 0; iv < 8; ++iv) {
    const float mul_0 = bf16_mul(in0_0[iv], in1_0[iv]);
    const float neg_0 = -in0_1[iv];
    const float mul_1 = bf16_mul(neg_0, in2_0[iv]);
    const float add_0 = bf16_add(mul_0, mul_1);
    out0_0[iv] = add_0;
    const float mul_2 = bf16_mul(in0_1[iv], in1_1[iv]);
    const float mul_3 = bf16_mul(in0_0[iv], in2_1[iv]);
    const float add_1 = bf16_add(mul_2, mul_3);
    out0_1[iv] = add_1;
  }
  store<8>(&out0[item_0 * 128 + item_1 * 8], repack<bf16>(out0_0));
  store<8>(&out0[item_0 * 128 + item_1 * 8 + 64], repack<bf16>(out0_1));
}

}  // namespace fxf
