namespace fxf {

namespace parts_da517ac97275 {

struct Arguments0 {
  const bf16* in0;
  const bf16* in1;
  const bf16* in2;
  bf16* out0;
  bf16* out1;
  int size0;
};

// Computes: slice, mul, neg, cat, add, reshape
// Schedule: transpose
//   batch: [a1_size1] as a1_size1 blocks
//   row: [4096] as 128 blocks x 16 threads x 2 elements
//   col: [64] as 8 threads x 8 elements
FXF_DEVICE void part0(const Arguments0& arguments, const int block) {
  const auto [in0, in1, in2, out0, out1, size0] = arguments;
  const int thread = thread_index();
  const int batch_block = block / 128;
  const int row_block = block % 128;
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const int batch = batch_block;
  const int row = row_block * 16 + row_thread;
  const int col = col_thread;
  Pack<bf16, 8> in0_0[2];
  Pack<bf16, 8> in0_1[2];
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    in0_0[rv] = load<8>(&in0[size0 * row * 256 + size0 * rv * 128 + batch * 128 + col * 8]);
    in0_1[rv] = load<8>(&in0[size0 * row * 256 + size0 * rv * 128 + batch * 128 + col * 8 + 64]);
  }
  Pack<bf16, 2> in1_0[8];
  Pack<bf16, 2> in2_0[8];
  Pack<bf16, 2> in1_1[8];
  Pack<bf16, 2> in2_1[8];
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) {
    in1_0[cv] = load<2>(&in1[col * 32768 + cv * 4096 + row * 2]);
    in2_0[cv] = load<2>(&in2[col * 32768 + cv * 4096 + row * 2]);
    in1_1[cv] = load<2>(&in1[col * 32768 + cv * 4096 + row * 2 + 262144]);
    in2_1[cv] = load<2>(&in2[col * 32768 + cv * 4096 + row * 2 + 262144]);
  }
  float out0_0[2][8];
  float out0_1[2][8];
  float out1_0[2][8];
  float out1_1[2][8];
  float out1_2[2][8];
  float out1_3[2][8];
  float out1_4[2][8];
  float out1_5[2][8];
  float out1_6[2][8];
  float out1_7[2][8];
  float out1_8[2][8];
  float out1_9[2][8];
  float out1_10[2][8];
  float out1_11[2][8];
  float out1_12[2][8];
  float out1_13[2][8];
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float mul_0 = in0_0[rv][cv] * in1_0[cv][rv];
      const float neg_0 = -in0_1[rv][cv];
      const float mul_1 = neg_0 * in2_0[cv][rv];
      const float add_0 = mul_0 + mul_1;
      out0_0[rv][cv] = add_0;
      const float mul_2 = in0_1[rv][cv] * in1_1[cv][rv];
      const float mul_3 = in0_0[rv][cv] * in2_1[cv][rv];
      const float add_1 = mul_2 + mul_3;
      out0_1[rv][cv] = add_1;
      out1_0[rv][cv] = add_0;
      out1_1[rv][cv] = add_1;
      out1_2[rv][cv] = add_0;
      out1_3[rv][cv] = add_1;
      out1_4[rv][cv] = add_0;
      out1_5[rv][cv] = add_1;
      out1_6[rv][cv] = add_0;
      out1_7[rv][cv] = add_1;
      out1_8[rv][cv] = add_0;
      out1_9[rv][cv] = add_1;
      out1_10[rv][cv] = add_0;
      out1_11[rv][cv] = add_1;
      out1_12[rv][cv] = add_0;
      out1_13[rv][cv] = add_1;
    }
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out0[size0 * row * 256 + size0 * rv * 128 + batch * 128 + col * 8], pack<bf16>(out0_0[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out0[size0 * row * 256 + size0 * rv * 128 + batch * 128 + col * 8 + 64], pack<bf16>(out0_1[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8], pack<bf16>(out1_0[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 64], pack<bf16>(out1_1[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 524288], pack<bf16>(out1_2[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 524352], pack<bf16>(out1_3[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 1048576], pack<bf16>(out1_4[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 1048640], pack<bf16>(out1_5[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 1572864], pack<bf16>(out1_6[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 1572928], pack<bf16>(out1_7[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 2097152], pack<bf16>(out1_8[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 2097216], pack<bf16>(out1_9[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 2621440], pack<bf16>(out1_10[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 2621504], pack<bf16>(out1_11[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 3145728], pack<bf16>(out1_12[rv]));
  }
  #pragma unroll
  for (int rv = 0; rv < 2; ++rv) {
    store<8>(&out1[batch * 3670016 + row * 256 + rv * 128 + col * 8 + 3145792], pack<bf16>(out1_13[rv]));
  }
}

struct Arguments1 {
  const bf16* in0;
  const bf16* in1;
  bf16* out0;
  bf16* out1;
  int size0;
  int size1;
  Divisor by0;
  Divisor by1;
  i64 scalar0;
  i64 scalar1;
  int size2;
};

// Computes: uniform, lt, mul, add, permute, reshape
// Schedule: pointwise
//   item: [4, a4_size1, 32] as ((a4_size1 + 1) // 2) blocks x 128 threads x 2 elements
FXF_DEVICE void part1(const Arguments1& arguments, const int block) {
  const auto [in0, in1, out0, out1, size0, size1, by0, by1, scalar0, scalar1, size2] = arguments;
  const int thread = thread_index();
  const bool item_live = block * 128 + thread + 1 < size0;
  const int item = item_live ? block * 128 + thread : size1;
  const int item_0 = item / 16;
  const int item_1 = item % 16;
  auto in0_0 = load<8>(&in0[(item_0 % by0) * 512 + (item / by1) * 128 + item_1 * 8]);
  auto in1_0 = load<8>(&in1[(item_0 % by0) * 512 + (item / by1) * 128 + item_1 * 8]);
  float out0_0[8];
  float out1_0[8];
  float out1_1[8];
  float out1_2[8];
  float out1_3[8];
  float out1_4[8];
  float out1_5[8];
  float out1_6[8];
  const i64 bitwise_and_0 = i64(0) & i64(1);
  const bool eq_0 = bitwise_and_0 == i64(0);
  const bool lt_0 = i64(0) < i64(2);
  const float sub_0 = 1.0f - 0.0f;
  const i64 bitwise_and_3 = i64(1) & i64(1);
  const bool eq_2 = bitwise_and_3 == i64(0);
  const bool lt_2 = i64(1) < i64(2);
  const i64 bitwise_and_6 = i64(2) & i64(1);
  const bool eq_4 = bitwise_and_6 == i64(0);
  const bool lt_4 = i64(2) < i64(2);
  const i64 bitwise_and_9 = i64(3) & i64(1);
  const bool eq_6 = bitwise_and_9 == i64(0);
  const bool lt_6 = i64(3) < i64(2);
  #pragma unroll
  for (int iv = 0; iv < 2; ++iv) {
    const i64 position_0 = (item_0 % by0) * 128 + (item / by1) * 32 + item_1 * 2 + iv;
    const i64 philox_low_0 = philox<0>(scalar0, position_0, scalar1);
    const i64 philox_high_0 = philox<1>(scalar0, position_0, scalar1);
    const i64 where_0 = lt_0 ? philox_low_0 : philox_high_0;
    const i64 bitwise_right_shift_0 = shift_right(where_0, i64(0));
    const i64 bitwise_and_1 = bitwise_right_shift_0 & i64(4294967295);
    const float cast_0 = convert<float>(bitwise_and_1);
    const float fma_0 = fma(cast_0, 2.3283064e-10f, 1.1641532e-10f);
    const i64 bitwise_right_shift_1 = shift_right(where_0, i64(32));
    const i64 bitwise_and_2 = bitwise_right_shift_1 & i64(4294967295);
    const float cast_1 = convert<float>(bitwise_and_2);
    const float fma_1 = fma(cast_1, 2.3283064e-10f, 1.1641532e-10f);
    const float where_1 = eq_0 ? fma_0 : fma_1;
    const float fma_2 = fma(where_1, sub_0, 0.0f);
    const float rounded_0 = round_to<bf16>(fma_2);
    const bool eq_1 = rounded_0 == 1.0f;
    const float where_2 = eq_1 ? 0.0f : rounded_0;
    const bool lt_1 = where_2 < 0.9f;
    const float cast_2 = convert<float>(lt_1);
    const float mul_0 = in1_0[iv * 4] * cast_2;
    const float add_0 = in0_0[iv * 4] + mul_0;
    out0_0[iv * 4] = add_0;
    const i64 where_3 = lt_2 ? philox_low_0 : philox_high_0;
    const i64 bitwise_right_shift_2 = shift_right(where_3, i64(0));
    const i64 bitwise_and_4 = bitwise_right_shift_2 & i64(4294967295);
    const float cast_3 = convert<float>(bitwise_and_4);
    const float fma_3 = fma(cast_3, 2.3283064e-10f, 1.1641532e-10f);
    const i64 bitwise_right_shift_3 = shift_right(where_3, i64(32));
    const i64 bitwise_and_5 = bitwise_right_shift_3 & i64(4294967295);
    const float cast_4 = convert<float>(bitwise_and_5);
    const float fma_4 = fma(cast_4, 2.3283064e-10f, 1.1641532e-10f);
    const float where_4 = eq_2 ? fma_3 : fma_4;
    const float fma_5 = fma(where_4, sub_0, 0.0f);
    const float rounded_1 = round_to<bf16>(fma_5);
    const bool eq_3 = rounded_1 == 1.0f;
    const float where_5 = eq_3 ? 0.0f : rounded_1;
    const bool lt_3 = where_5 < 0.9f;
    const float cast_5 = convert<float>(lt_3);
    const float mul_1 = in1_0[iv * 4 + 1] * cast_5;
    const float add_1 = in0_0[iv * 4 + 1] + mul_1;
    out0_0[iv * 4 + 1] = add_1;
    const i64 where_6 = lt_4 ? philox_low_0 : philox_high_0;
    const i64 bitwise_right_shift_4 = shift_right(where_6, i64(0));
    const i64 bitwise_and_7 = bitwise_right_shift_4 & i64(4294967295);
    const float cast_6 = convert<float>(bitwise_and_7);
    const float fma_6 = fma(cast_6, 2.3283064e-10f, 1.1641532e-10f);
    const i64 bitwise_right_shift_5 = shift_right(where_6, i64(32));
    const i64 bitwise_and_8 = bitwise_right_shift_5 & i64(4294967295);
    const float cast_7 = convert<float>(bitwise_and_8);
    const float fma_7 = fma(cast_7, 2.3283064e-10f, 1.1641532e-10f);
    const float where_7 = eq_4 ? fma_6 : fma_7;
    const float fma_8 = fma(where_7, sub_0, 0.0f);
    const float rounded_2 = round_to<bf16>(fma_8);
    const bool eq_5 = rounded_2 == 1.0f;
    const float where_8 = eq_5 ? 0.0f : rounded_2;
    const bool lt_5 = where_8 < 0.9f;
    const float cast_8 = convert<float>(lt_5);
    const float mul_2 = in1_0[iv * 4 + 2] * cast_8;
    const float add_2 = in0_0[iv * 4 + 2] + mul_2;
    out0_0[iv * 4 + 2] = add_2;
    const i64 where_9 = lt_6 ? philox_low_0 : philox_high_0;
    const i64 bitwise_right_shift_6 = shift_right(where_9, i64(0));
    const i64 bitwise_and_10 = bitwise_right_shift_6 & i64(4294967295);
    const float cast_9 = convert<float>(bitwise_and_10);
    const float fma_9 = fma(cast_9, 2.3283064e-10f, 1.1641532e-10f);
    const i64 bitwise_right_shift_7 = shift_right(where_9, i64(32));
    const i64 bitwise_and_11 = bitwise_right_shift_7 & i64(4294967295);
    const float cast_10 = convert<float>(bitwise_and_11);
    const float fma_10 = fma(cast_10, 2.3283064e-10f, 1.1641532e-10f);
    const float where_10 = eq_6 ? fma_9 : fma_10;
    const float fma_11 = fma(where_10, sub_0, 0.0f);
    const float rounded_3 = round_to<bf16>(fma_11);
    const bool eq_7 = rounded_3 == 1.0f;
    const float where_11 = eq_7 ? 0.0f : rounded_3;
    const bool lt_7 = where_11 < 0.9f;
    const float cast_11 = convert<float>(lt_7);
    const float mul_3 = in1_0[iv * 4 + 3] * cast_11;
    const float add_3 = in0_0[iv * 4 + 3] + mul_3;
    out0_0[iv * 4 + 3] = add_3;
    out1_0[iv * 4] = add_0;
    out1_0[iv * 4 + 1] = add_1;
    out1_0[iv * 4 + 2] = add_2;
    out1_0[iv * 4 + 3] = add_3;
    out1_1[iv * 4] = add_0;
    out1_1[iv * 4 + 1] = add_1;
    out1_1[iv * 4 + 2] = add_2;
    out1_1[iv * 4 + 3] = add_3;
    out1_2[iv * 4] = add_0;
    out1_2[iv * 4 + 1] = add_1;
    out1_2[iv * 4 + 2] = add_2;
    out1_2[iv * 4 + 3] = add_3;
    out1_3[iv * 4] = add_0;
    out1_3[iv * 4 + 1] = add_1;
    out1_3[iv * 4 + 2] = add_2;
    out1_3[iv * 4 + 3] = add_3;
    out1_4[iv * 4] = add_0;
    out1_4[iv * 4 + 1] = add_1;
    out1_4[iv * 4 + 2] = add_2;
    out1_4[iv * 4 + 3] = add_3;
    out1_5[iv * 4] = add_0;
    out1_5[iv * 4 + 1] = add_1;
    out1_5[iv * 4 + 2] = add_2;
    out1_5[iv * 4 + 3] = add_3;
    out1_6[iv * 4] = add_0;
    out1_6[iv * 4 + 1] = add_1;
    out1_6[iv * 4 + 2] = add_2;
    out1_6[iv * 4 + 3] = add_3;
  }
  if (item_live) {
    store<8>(&out0[(item_0 % by0) * 512 + (item / by1) * 128 + item_1 * 8], pack<bf16>(out0_0));
    store<8>(&out1[(item / by1) * size2 * 896 + (item % by1) * 8], pack<bf16>(out1_0));
    store<8>(&out1[(item / by1) * size2 * 896 + size2 * 128 + (item % by1) * 8], pack<bf16>(out1_1));
    store<8>(&out1[(item / by1) * size2 * 896 + size2 * 256 + (item % by1) * 8], pack<bf16>(out1_2));
    store<8>(&out1[(item / by1) * size2 * 896 + size2 * 384 + (item % by1) * 8], pack<bf16>(out1_3));
    store<8>(&out1[(item / by1) * size2 * 896 + size2 * 512 + (item % by1) * 8], pack<bf16>(out1_4));
    store<8>(&out1[(item / by1) * size2 * 896 + size2 * 640 + (item % by1) * 8], pack<bf16>(out1_5));
    store<8>(&out1[(item / by1) * size2 * 896 + size2 * 768 + (item % by1) * 8], pack<bf16>(out1_6));
  }
}

struct Arguments2 {
  const bf16* in0;
  const bf16* in1;
  const bf16* in2;
  bf16* out0;
  int size0;
  int size1;
  int size2;
};

// Computes: slice, mul, neg, cat, add, stride_order
// Schedule: pointwise
//   batch: [] as 1 thread
//   row: [a0_size1] as ((a0_size1 + 3) // 4) blocks x 4 unrolled
//   col: [4096, 64] as 256 blocks x 128 threads x 8 elements
FXF_DEVICE void part2(const Arguments2& arguments, const int block) {
  const auto [in0, in1, in2, out0, size0, size1, size2] = arguments;
  const int thread = thread_index();
  const int row_block = block / 256;
  const int col_block = block % 256;
  const int col = col_block * 128 + thread;
  Pack<bf16, 8> in0_0[4];
  Pack<bf16, 8> in0_1[4];
  const int col_0 = col / 8;
  const int col_1 = col % 8;
  #pragma unroll
  for (int row_u = 0; row_u < 4; ++row_u) {
    const bool row_live = row_block * 4 + row_u + 1 < size0;
    const int row = row_live ? row_block * 4 + row_u : size1;
    in0_0[row_u] = load<8>(&in0[col_0 * size2 * 128 + row * 128 + col_1 * 8]);
    in0_1[row_u] = load<8>(&in0[col_0 * size2 * 128 + row * 128 + col_1 * 8 + 64]);
  }
  Pack<bf16, 1> in1_0[8];
  Pack<bf16, 1> in2_0[8];
  Pack<bf16, 1> in1_1[8];
  Pack<bf16, 1> in2_1[8];
  #pragma unroll
  for (int cv = 0; cv < 8; ++cv) {
    in1_0[cv] = load<1>(&in1[col_1 * 32768 + cv * 4096 + col_0]);
    in2_0[cv] = load<1>(&in2[col_1 * 32768 + cv * 4096 + col_0]);
    in1_1[cv] = load<1>(&in1[col_1 * 32768 + cv * 4096 + col_0 + 262144]);
    in2_1[cv] = load<1>(&in2[col_1 * 32768 + cv * 4096 + col_0 + 262144]);
  }
  #pragma unroll
  for (int row_u = 0; row_u < 4; ++row_u) {
    const bool row_live = row_block * 4 + row_u + 1 < size0;
    const int row = row_live ? row_block * 4 + row_u : size1;
    const auto neg_0 = -in0_1[row_u];
    float out0_0[8];
    float out0_1[8];
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) {
      const float mul_0 = in0_0[row_u][cv] * in1_0[cv][0];
      const float mul_1 = neg_0[cv] * in2_0[cv][0];
      const float add_0 = mul_0 + mul_1;
      out0_0[cv] = add_0;
      const float mul_2 = in0_1[row_u][cv] * in1_1[cv][0];
      const float mul_3 = in0_0[row_u][cv] * in2_1[cv][0];
      const float add_1 = mul_2 + mul_3;
      out0_1[cv] = add_1;
    }
    if (row_live) {
      store<8>(&out0[row * 524288 + col_0 * 128 + col_1 * 8], pack<bf16>(out0_0));
      store<8>(&out0[row * 524288 + col_0 * 128 + col_1 * 8 + 64], pack<bf16>(out0_1));
    }
  }
}

}  // namespace parts_da517ac97275

// 3 independent parts, each in its own range of blocks.
extern "C" __global__ void __launch_bounds__(128) fused_uniform_lt_mul_add_da517ac97275(
    const __grid_constant__ Parts<parts_da517ac97275::Arguments0, 1> table0,
    const __grid_constant__ Parts<parts_da517ac97275::Arguments1, 1> table1,
    const __grid_constant__ Parts<parts_da517ac97275::Arguments2, 1> table2) {
  wait_for_predecessor();
  const int block = block_index();
  if (table0.holds(block)) {
    const int i = table0.find(block);
    return parts_da517ac97275::part0(table0.arguments[i], block - table0.bounds[i]);
  }
  if (table1.holds(block)) {
    const int i = table1.find(block);
    return parts_da517ac97275::part1(table1.arguments[i], block - table1.bounds[i]);
  }
  if (table2.holds(block)) {
    const int i = table2.find(block);
    return parts_da517ac97275::part2(table2.arguments[i], block - table2.bounds[i]);
  }
}

}  // namespace fxf
