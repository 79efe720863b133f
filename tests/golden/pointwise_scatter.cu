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
//   item: [8192, 256] as 2048 blocks x 8 unrolled x 128 threads
extern "C" __global__ void __launch_bounds__(128) fused_index_add_69313b7f42df(
    const float* in0, const i64* in1, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  Pack<float, 1> in0_0[8];
  Pack<i64, 1> in1_0[8];
  #pragma unroll
  for (int item_u = 0; item_u < 8; ++item_u) {
    const int item = block * 1024 + item_u * 128 + thread;
    in0_0[item_u] = load<1>(&in0[item]);
    const int item_0 = item / 256;
    in1_0[item_u] = load<1>(&in1[item_0]);
  }
  #pragma unroll
  for (int item_u = 0; item_u < 8; ++item_u) {
    const int item = block * 1024 + item_u * 128 + thread;
    const int index_0 = checked_index(in1_0[item_u][0], 512);
    const int item_1 = item % 256;
    atomic_add(&out0[index_0 * 256 + item_1], in0_0[item_u][0]);
  }
}

}  // namespace fxf
