namespace fxf {

namespace parts_630b67f79fea {

struct Arguments0 {
  const bf16* in0;
  float* out0;
  int size0;
  int size1;
  int size2;
  int size3;
};

// Computes: broadcast
// Schedule: pointwise
//   item: [a1_size0] as (((a1_size0 // 4) + 511) // 512) blocks x 4 unrolled x 128 threads x 4 elements, edges peeled
FXF_DEVICE void part0(const Arguments0& arguments, const int block) {
  const auto [in0, out0, size0, size1, size2, size3] = arguments;
  const int thread = thread_index();
  Pack<bf16, 4> in0_0[4];
  #pragma unroll
  for (int item_u = 0; item_u < 4; ++item_u) {
    const bool item_live = block * 512 + item_u * 128 + thread + 1 < size0;
    const int item = item_live ? block * 512 + item_u * 128 + thread : size1;
    in0_0[item_u] = load<4>(&in0[item * 4]);
  }
  #pragma unroll 1
  for (int e = thread; block == 0 && e < size2; e += 128) {
    const int item_edge = e + size3;
    auto in0_1 = load<1>(&in0[item_edge]);
    store_one(&out0[item_edge], in0_1[0]);
  }
  #pragma unroll
  for (int item_u = 0; item_u < 4; ++item_u) {
    const bool item_live = block * 512 + item_u * 128 + thread + 1 < size0;
    const int item = item_live ? block * 512 + item_u * 128 + thread : size1;
    float out0_0[4];
    #pragma unroll
    for (int iv = 0; iv < 4; ++iv) out0_0[iv] = in0_0[item_u][iv];
    if (item_live) store<4>(&out0[item * 4], pack<float>(out0_0));
  }
}

struct Arguments1 {
  const i64* in0;
  float* out0;
  int size0;
  int size1;
  int size2;
  int size3;
};

// Computes: broadcast
// Schedule: pointwise
//   item: [a2_size1] as (((a2_size1 // 2) + 511) // 512) blocks x 4 unrolled x 128 threads x 2 elements, edges peeled
FXF_DEVICE void part1(const Arguments1& arguments, const int block) {
  const auto [in0, out0, size0, size1, size2, size3] = arguments;
  const int thread = thread_index();
  Pack<i64, 2> in0_0[4];
  #pragma unroll
  for (int item_u = 0; item_u < 4; ++item_u) {
    const bool item_live = block * 512 + item_u * 128 + thread + 1 < size0;
    const int item = item_live ? block * 512 + item_u * 128 + thread : size1;
    in0_0[item_u] = load<2>(&in0[item * 2]);
  }
  #pragma unroll 1
  for (int e = thread; block == 0 && e < size2; e += 128) {
    const int item_edge = e + size3;
    auto in0_1 = load<1>(&in0[item_edge]);
    const float cast_0 = convert<float>(in0_1[0]);
    store_one(&out0[item_edge], cast_0);
  }
  #pragma unroll
  for (int item_u = 0; item_u < 4; ++item_u) {
    const bool item_live = block * 512 + item_u * 128 + thread + 1 < size0;
    const int item = item_live ? block * 512 + item_u * 128 + thread : size1;
    float out0_0[2];
    #pragma unroll
    for (int iv = 0; iv < 2; ++iv) {
      const float cast_1 = convert<float>(in0_0[item_u][iv]);
      out0_0[iv] = cast_1;
    }
    if (item_live) store<2>(&out0[item * 2], pack<float>(out0_0));
  }
}

struct Arguments2 {
  const bf16* in0;
  bf16* out0;
  Divisor by0;
  Divisor by1;
  int size0;
};

// Computes: reshape
// Schedule: pointwise
//   item: [8, a0_size1, 128] as a0_size1 blocks x 128 threads x 8 elements
FXF_DEVICE void part2(const Arguments2& arguments, const int block) {
  const auto [in0, out0, by0, by1, size0] = arguments;
  const int thread = thread_index();
  const int item = block * 128 + thread;
  const int item_0 = item / 16;
  const int item_1 = item % 16;
  auto in0_0 = load<8>(&in0[(item_0 % by0) * 1024 + (item / by1) * 128 + item_1 * 8]);
  store<8>(&out0[(item / by1) * size0 * 512 + (item % by1) * 8], in0_0);
  store<8>(&out0[(item / by1) * size0 * 512 + size0 * 128 + (item % by1) * 8], in0_0);
  store<8>(&out0[(item / by1) * size0 * 512 + size0 * 256 + (item % by1) * 8], in0_0);
  store<8>(&out0[(item / by1) * size0 * 512 + size0 * 384 + (item % by1) * 8], in0_0);
}

}  // namespace parts_630b67f79fea

// 3 independent parts, each in its own range of blocks.
extern "C" __global__ void __launch_bounds__(128) fused_broadcast_reshape_630b67f79fea(
    const __grid_constant__ Parts<parts_630b67f79fea::Arguments0, 1> table0,
    const __grid_constant__ Parts<parts_630b67f79fea::Arguments1, 1> table1,
    const __grid_constant__ Parts<parts_630b67f79fea::Arguments2, 1> table2) {
  wait_for_predecessor();
  const int block = block_index();
  if (table0.holds(block)) {
    const int i = table0.find(block);
    return parts_630b67f79fea::part0(table0.arguments[i], block - table0.bounds[i]);
  }
  if (table1.holds(block)) {
    const int i = table1.find(block);
    return parts_630b67f79fea::part1(table1.arguments[i], block - table1.bounds[i]);
  }
  if (table2.holds(block)) {
    const int i = table2.find(block);
    return parts_630b67f79fea::part2(table2.arguments[i], block - table2.bounds[i]);
  }
}

}  // namespace fxf
