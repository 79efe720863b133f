namespace fxf {

// Computes: split, mul, neg, cat, add
// Schedule: pointwise
//   item: [32, 2048, 64] as 4096 blocks x 128 threads x 8 elements
extern "C" __global__ void __launch_bounds__(128) fused_mul_neg_cat_add_4b64100edf2b(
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
  const auto mul_0 = in0_0 * in1_0;
  const auto neg_0 = -in0_1;
  const auto mul_1 = neg_0 * in2_0;
  const auto add_0 = mul_0 + mul_1;
  const auto mul_2 = in0_1 * in1_1;
  const auto mul_3 = in0_0 * in2_1;
  const auto add_1 = mul_2 + mul_3;
  store<8>(&out0[item_0 * 128 + item_1 * 8], add_0);
  store<8>(&out0[item_0 * 128 + item_1 * 8 + 64], add_1);
}

}  // namespace fxf
