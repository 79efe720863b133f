namespace fxf {

// Computes: sort
// Schedule: sort
//   row: [512] as 512 blocks
//   col: [4096] as 4 unrolled x 512 threads x 2 elements
extern "C" __global__ void __launch_bounds__(512) fused_sort_7842f2a52edc(
    const i64* in0, i64* out0, i64* out1) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const i64 row_block = block;
  const i64 col_thread = thread;
  const i64 row = row_block;
  auto* sorted_0 = shared_memory<char>(0);
  Sorter<i64, i32, false, 4096, 512, 8, false> sorter_0 = {sorted_0, u32(0), u32(col_thread)};
  Pack<i64, 2> in0_0[4];
  #pragma unroll
  for (i64 col_u = 0; col_u < 4; ++col_u) {
    const i64 col = col_u * 512 + col_thread;
    in0_0[col_u] = load<2>(&in0[row * 4096 + col * 2]);
  }
  #pragma unroll
  for (i64 col_u = 0; col_u < 4; ++col_u) {
    const i64 col = col_u * 512 + col_thread;
    #pragma unroll
    for (i64 cv = 0; cv < 2; ++cv) {
      const i64 position_0 = col * 2 + cv;
      const i32 cast_0 = convert<i32>(position_0);
      sorter_0.put(col_u * 2 + cv, in0_0[col_u][cv], cast_0);
    }
  }
  sorter_0.sort();

  // Along the ranks
  const i64 rank_thread = col_thread;
  #pragma unroll
  for (i64 rank_u = 0; rank_u < 8; ++rank_u) {
    const i64 rank = rank_u * 512 + rank_thread;
    const i64 value_0 = sorter_0.value(rank);
    const i64 position_1 = sorter_0.position(rank);
    store_one(&out0[row * 4096 + rank], value_0);
    store_one(&out1[row * 4096 + rank], position_1);
  }
}

}  // namespace fxf
