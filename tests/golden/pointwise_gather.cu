namespace fxf {

// Computes: embedding, add
// Schedule: pointwise
//   item: [8192, 1024] as 4096 blocks x 2 unrolled x 128 threads x 8 elements
extern "C" __global__ void __launch_bounds__(128) fused_embedding_add_e1384e15b854(
    const i64* in0, const bf16* in1, const bf16* in2, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  Pack<i64, 1> in0_0[2];
  Pack<bf16, 8> in1_0[2];
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    const int item_0 = item / 128;
    in0_0[item_u] = load<1>(&in0[item_0]);
    in1_0[item_u] = load<8>(&in1[item * 8]);
  }
  Pack<bf16, 8> in2_0[2];
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    const int index_0 = checked_index(in0_0[item_u][0], 32000);
    const int item_1 = item % 128;
    in2_0[item_u] = load<8>(&in2[index_0 * 1024 + item_1 * 8]);
  }
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    const auto add_0 = in2_0[item_u] + in1_0[item_u];
    store<8>(&out0[item * 8], add_0);
  }
}

}  // namespace fxf
