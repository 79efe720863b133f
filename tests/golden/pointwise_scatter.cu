namespace fxf {

// Computes: a copy
// Schedule: pointwise
//   item: [131072] as 256 blocks x 128 threads x 4 elements
extern "C" __global__ void __launch_bounds__(128) fused_copy_2f85964bef31(
    const float* in0, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int item = block * 128 + thread;
  auto in0_0 = load<4>(&in0[item * 4]);
  float out0_0[4];
  #pragma unroll
  for (int iv = 0; iv < 4; ++iv) out0_0[iv] = in0_0[iv];
  store<4>(&out0[item * 4], pack<float>(out0_0));
}

}  // namespace fxf

namespace fxf {

// Computes: index_add
// Schedule: pointwise
//   item: [8192, 256] as 4096 blocks x 128 threads x 4 elements
extern "C" __global__ void __launch_bounds__(128) fused_index_add_c0e2dd5f29e5(
    const float* in0, const i64* in1, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int item = block * 128 + thread;
  auto in0_0 = load<4>(&in0[item * 4]);
  const int item_0 = item / 64;
  auto in1_0 = load<1>(&in1[item_0]);
  float out0_0[4];
  #pragma unroll
  for (int iv = 0; iv < 4; ++iv) out0_0[iv] = in0_0[iv];
  const int index_0 = checked_index(in1_0[0], 512);
  const int item_1 = item % 64;
  atomic_add<4>(&out0[index_0 * 256 + item_1 * 4], pack<float>(out0_0));
}

}  // namespace fxf
