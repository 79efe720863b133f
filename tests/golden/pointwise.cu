namespace fxf {

// Computes: add, gelu
// Schedule: pointwise
//   item: [8192, 4096] as 16384 blocks x 2 unrolled x 128 threads x 8 elements
extern "C" __global__ void __launch_bounds__(128) fused_add_gelu_8f25da738998(
    const bf16* in0, const bf16* in1, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  Pack<bf16, 8> in0_0[2];
  Pack<bf16, 8> in1_0[2];
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    in0_0[item_u] = load<8>(&in0[item * 8]);
    const int item_0 = item % 512;
    in1_0[item_u] = load<8>(&in1[item_0 * 8]);
  }
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    const auto add_0 = in0_0[item_u] + in1_0[item_u];
    float out0_0[8];
    #pragma unroll
    for (int iv = 0; iv < 8; ++iv) {
      const float gelu_0 = fast_gelu(add_0[iv]);
      out0_0[iv] = gelu_0;
    }
    store<8>(&out0[item * 8], pack<bf16>(out0_0));
  }
}

}  // namespace fxf
