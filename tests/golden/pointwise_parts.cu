namespace fxf {

namespace parts_29e87ad3e625 {

struct Arguments0 {
  const bf16* in0;
  bf16* out0;
};

// Computes: relu, mul, cat, constant_pad_nd
// Schedule: pointwise
//   item: [8192, 1024] as 4096 blocks x 2 unrolled x 128 threads x 8 elements
FXF_DEVICE void part0(const Arguments0& arguments, const int block) {
  const auto [in0, out0] = arguments;
  const int thread = thread_index();
  Pack<bf16, 8> in0_0[2];
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    in0_0[item_u] = load<8>(&in0[item * 8]);
  }
  #pragma unroll
  for (int item_u = 0; item_u < 2; ++item_u) {
    const int item = block * 256 + item_u * 128 + thread;
    const auto maximum_0 = maximum(in0_0[item_u], splat<bf16, 8>(0.0f));
    const int item_0 = item / 128;
    const int item_1 = item % 128;
    store<8>(&out0[item_0 * 1536 + item_1 * 8], maximum_0);
  }
}

struct Arguments1 {
  const bf16* in0;
  bf16* out0;
};

// Computes: relu, mul, cat, constant_pad_nd
// Schedule: pointwise
//   item: [8192, 496] as 3968 blocks x 128 threads x 8 elements
FXF_DEVICE void part1(const Arguments1& arguments, const int block) {
  const auto [in0, out0] = arguments;
  const int thread = thread_index();
  const int item = block * 128 + thread;
  auto in0_0 = load<8>(&in0[item * 8]);
  const auto mul_0 = in0_0 * splat<bf16, 8>(2.0f);
  const int item_0 = item / 62;
  const int item_1 = item % 62;
  store<8>(&out0[item_0 * 1536 + item_1 * 8 + 1024], mul_0);
}

struct Arguments2 {
  bf16* out0;
};

// Computes: relu, mul, cat, constant_pad_nd
// Schedule: pointwise
//   item: [8192, 16] as 128 blocks x 128 threads x 8 elements
FXF_DEVICE void part2(const Arguments2& arguments, const int block) {
  const auto [out0] = arguments;
  const int thread = thread_index();
  const int item = block * 128 + thread;
  float out0_0[8];
  #pragma unroll
  for (int iv = 0; iv < 8; ++iv) out0_0[iv] = 0.0f;
  const int item_0 = item / 2;
  const int item_1 = item % 2;
  store<8>(&out0[item_0 * 1536 + item_1 * 8 + 1520], repack<bf16>(out0_0));
}

}  // namespace parts_29e87ad3e625

// 3 independent parts, each in its own range of blocks.
extern "C" __global__ void __launch_bounds__(128) fused_relu_mul_cat_constant_pad_nd_29e87ad3e625(
    const __grid_constant__ Parts<parts_29e87ad3e625::Arguments0, 1> table0,
    const __grid_constant__ Parts<parts_29e87ad3e625::Arguments1, 1> table1,
    const __grid_constant__ Parts<parts_29e87ad3e625::Arguments2, 1> table2) {
  await_predecessor();
  const int block = block_index();
  if (table0.holds(block)) {
    const int i = table0.find(block);
    return parts_29e87ad3e625::part0(table0.arguments[i], block - table0.bounds[i]);
  }
  if (table1.holds(block)) {
    const int i = table1.find(block);
    return parts_29e87ad3e625::part1(table1.arguments[i], block - table1.bounds[i]);
  }
  if (table2.holds(block)) {
    const int i = table2.find(block);
    return parts_29e87ad3e625::part2(table2.arguments[i], block - table2.bounds[i]);
  }
}

}  // namespace fxf
