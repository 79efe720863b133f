namespace fxf {

namespace parts_f40f4f6c66a7 {

struct Arguments0 {
  const bf16* in0;
  bf16* out0;
  Divisor by0;
  int size0;
};

// Computes: reshape, sum
// Schedule: pointwise
//   item: [16, 128 * a0_size2] as 2 * a0_size2 blocks x 128 threads x 8 elements
FXF_DEVICE void part0(const Arguments0& arguments, const int block) {
  const auto [in0, out0, by0, size0] = arguments;
  const int thread = thread_index();
  const int item = block * 128 + thread;
  auto in0_0 = load<8>(&in0[(item / by0) * size0 * 512 + (item % by0) * 8]);
  auto in0_1 = load<8>(&in0[(item / by0) * size0 * 512 + size0 * 128 + (item % by0) * 8]);
  auto in0_2 = load<8>(&in0[(item / by0) * size0 * 512 + size0 * 256 + (item % by0) * 8]);
  auto in0_3 = load<8>(&in0[(item / by0) * size0 * 512 + size0 * 384 + (item % by0) * 8]);
  float out0_0[8];
  #pragma unroll
  for (int iv = 0; iv < 8; ++iv) {
    Sum<float> sum_0;
    sum_0.add(in0_0[iv]);
    sum_0.add(in0_1[iv]);
    sum_0.add(in0_2[iv]);
    sum_0.add(in0_3[iv]);
    out0_0[iv] = sum_0.value;
  }
  store<8>(&out0[item * 8], pack<bf16>(out0_0));
}

struct Arguments1 {
  const bf16* in0;
  bf16* out0;
  int size0;
  int size1;
  Divisor by0;
  int size2;
};

// Computes: sum
// Schedule: pointwise
//   item: [a1_size0 * a1_size1, 128 * a1_size3] as ((a1_size0 * a1_size1 * a1_size3 + 7) // 8) blocks x 128 threads x 8 elements
FXF_DEVICE void part1(const Arguments1& arguments, const int block) {
  const auto [in0, out0, size0, size1, by0, size2] = arguments;
  const int thread = thread_index();
  const bool item_live = block * 128 + thread + 1 < size0;
  const int item = item_live ? block * 128 + thread : size1;
  auto in0_0 = load<8>(&in0[(item / by0) * size2 * 512 + (item % by0) * 8]);
  auto in0_1 = load<8>(&in0[(item / by0) * size2 * 512 + size2 * 128 + (item % by0) * 8]);
  auto in0_2 = load<8>(&in0[(item / by0) * size2 * 512 + size2 * 256 + (item % by0) * 8]);
  auto in0_3 = load<8>(&in0[(item / by0) * size2 * 512 + size2 * 384 + (item % by0) * 8]);
  float out0_0[8];
  #pragma unroll
  for (int iv = 0; iv < 8; ++iv) {
    Sum<float> sum_0;
    sum_0.add(in0_0[iv]);
    sum_0.add(in0_1[iv]);
    sum_0.add(in0_2[iv]);
    sum_0.add(in0_3[iv]);
    out0_0[iv] = sum_0.value;
  }
  if (item_live) store<8>(&out0[item * 8], pack<bf16>(out0_0));
}

}  // namespace parts_f40f4f6c66a7

// 2 independent parts, each in its own range of blocks.
extern "C" __global__ void __launch_bounds__(128) fused_reshape_sum_f40f4f6c66a7(
    const __grid_constant__ Parts<parts_f40f4f6c66a7::Arguments0, 1> table0,
    const __grid_constant__ Parts<parts_f40f4f6c66a7::Arguments1, 1> table1) {
  wait_for_predecessor();
  const int block = block_index();
  if (table0.holds(block)) {
    const int i = table0.find(block);
    return parts_f40f4f6c66a7::part0(table0.arguments[i], block - table0.bounds[i]);
  }
  if (table1.holds(block)) {
    const int i = table1.find(block);
    return parts_f40f4f6c66a7::part1(table1.arguments[i], block - table1.bounds[i]);
  }
}

}  // namespace fxf
