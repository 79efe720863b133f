namespace fxf {

// Computes: to_copy, mul, mean, sub, sum
// Schedule: inner_outer, recompute, prefetch, a ring of 2 steps
//   row: [8192] as all steps x 264 blocks
//   col: [4096] as 2 unrolled x 256 threads x 8 elements
extern "C" __global__ void __launch_bounds__(256, 2) fused_mul_mean_sub_sum_1b748d75ae76(
    const bf16* in0, const bf16* in1, const float* in2, bf16* out0, float* out1) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  Sum<float> sum_0[16];
  auto* ring_0 = shared_memory<Pack<bf16, 8>>(0);
  auto* ring_1 = shared_memory<Pack<bf16, 8>>(16384);
  auto* ring_2 = shared_memory<Pack<float, 1>>(32768);
  #pragma unroll 1
  for (int stage = 0; stage < 2; ++stage) {
    if (stage * 264 + block < 8192) {
      const int later_0 = stage;
      const int row_step = later_0;
      const int row = row_step * 264 + block;
      #pragma unroll
      for (int col_u = 0; col_u < 2; ++col_u) {
        const int col = col_u * 256 + thread;
        copy_async<8, 8>(&ring_0[stage * 512 + col_u * 256 + thread], &in0[row * 4096 + col * 8]);
      }
      #pragma unroll
      for (int col_u = 0; col_u < 2; ++col_u) {
        const int col = col_u * 256 + thread;
        copy_async<8, 8>(&ring_1[stage * 512 + col_u * 256 + thread], &in1[row * 4096 + col * 8]);
      }
      copy_async<1, 1>(&ring_2[stage * 256 + thread], &in2[row]);
    }
    commit_copies();
  }
  auto* slots_0 = shared_memory<Sum<float>>(34816);
  #pragma unroll 1
  for (int row_step = 0; row_step * 264 + block < 8192; ++row_step) {
    const int row = row_step * 264 + block;
    const int stage = row_step % 2;
    wait_for_copy_groups<1>();
    Pack<bf16, 8> in0_0[2];
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      in0_0[col_u] = load_shared(&ring_0[stage * 512 + col_u * 256 + thread]);
    }
    Pack<bf16, 8> in1_0[2];
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      in1_0[col_u] = load_shared(&ring_1[stage * 512 + col_u * 256 + thread]);
    }
    auto in2_0 = load_shared(&ring_2[stage * 256 + thread]);
    if (row_step * 264 + block < 7664) {
      const int later_1 = row_step + 2;
      const int row_step = later_1;
      const int row = row_step * 264 + block;
      #pragma unroll
      for (int col_u = 0; col_u < 2; ++col_u) {
        const int col = col_u * 256 + thread;
        copy_async<8, 8>(&ring_0[stage * 512 + col_u * 256 + thread], &in0[row * 4096 + col * 8]);
      }
      #pragma unroll
      for (int col_u = 0; col_u < 2; ++col_u) {
        const int col = col_u * 256 + thread;
        copy_async<8, 8>(&ring_1[stage * 512 + col_u * 256 + thread], &in1[row * 4096 + col * 8]);
      }
      copy_async<1, 1>(&ring_2[stage * 256 + thread], &in2[row]);
    }
    commit_copies();

    // Pass 1 of 2
    Sum<float> sum_1;
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float mul_0 = in1_0[col_u][cv] * in2_0[0];
        const float mul_1 = in0_0[col_u][cv] * mul_0;
        sum_1.add(mul_1);
      }
    }
    Team<256, 1, 256>::publish(sum_1, slots_0 + (row_step % 2) * 8);
    sync_block();
    sum_1 = Team<256, 1, 256>::collect(slots_0 + (row_step % 2) * 8, true);

    // Pass 2 of 2
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) in0_0[col_u].pin();
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) in1_0[col_u].pin();
    const float mul_4 = sum_1.value * 0.00024414062f;
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      const int col = col_u * 256 + thread;
      float out0_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float mul_2 = in1_0[col_u][cv] * in2_0[0];
        const float mul_3 = in0_0[col_u][cv] * mul_2;
        sum_0[8 * col_u + cv].add(mul_3);
        const float mul_5 = mul_2 * mul_4;
        const float sub_0 = in0_0[col_u][cv] - mul_5;
        const float mul_6 = sub_0 * in2_0[0];
        out0_0[cv] = mul_6;
      }
      store<8>(&out0[row * 4096 + col * 8], pack<bf16>(out0_0));
    }
  }
  #pragma unroll
  for (int col_u = 0; col_u < 2; ++col_u) {
    const int col = col_u * 256 + thread;
    float out1_0[8];
    #pragma unroll
    for (int cv = 0; cv < 8; ++cv) out1_0[cv] = sum_0[8 * col_u + cv].value;
    store<4>(&out1[block * 4096 + col * 8], pack<float>(out1_0));
  }
}

}  // namespace fxf

namespace fxf {

// Computes: to_copy, mul, mean, sub, sum
// Schedule: reduction
//   row: [264] as 5 unrolled x 64 threads
//   col: [4096] as 128 blocks x 8 threads x 4 elements
extern "C" __global__ void __launch_bounds__(512, 2) fused_mul_mean_sub_sum_8f6857d50834(
    const float* in0, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const int col = block * 8 + col_thread;
  Sum<float> sum_0[4];
  Pack<float, 4> in0_0[5];
  #pragma unroll
  for (int row_u = 0; row_u < 5; ++row_u) {
    const bool row_live = row_u * 64 + row_thread < 264;
    const int row = row_live ? row_u * 64 + row_thread : 263;
    in0_0[row_u] = load<4>(&in0[row * 4096 + col * 4]);
  }
  #pragma unroll
  for (int row_u = 0; row_u < 5; ++row_u) {
    const bool row_live = row_u * 64 + row_thread < 264;
    #pragma unroll
    for (int cv = 0; cv < 4; ++cv) if (row_live) sum_0[cv].add(in0_0[row_u][cv]);
  }
  auto* slots_0 = shared_memory<Sum<float>>(0);
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) Team<64, 8, 512>::publish(sum_0[cv], slots_0 + cv * 128);
  auto* totals_0 = shared_memory<Sum<float>>(2048);
  sync_block();
  Team<64, 8, 512>::add_up<4>(slots_0, totals_0);
  sync_block();
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) sum_0[cv] = Team<64, 8, 512>::total(totals_0, cv);
  float out0_0[4];
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) out0_0[cv] = sum_0[cv].value;
  if (row_thread == 0) store<4>(&out0[col * 4], pack<float>(out0_0));
}

}  // namespace fxf
