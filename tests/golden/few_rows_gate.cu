namespace fxf {

// Computes: to_copy, pow, mean, add, rsqrt, mul, t, mm, silu
// Schedule: few_rows, tensor cores, 132 persistent blocks, a ring of 9 steps
//   batch: [] as 1 thread
//   m: [8] as 8 unrolled
//   n: [14336] as 896 blocks x 2 warps x 8 threads
//   k: [4096] as all steps x 4 warps x 4 threads x 16 elements
extern "C" __global__ void __launch_bounds__(256, 1) fused_mm_pow_mean_add_d8e68658de7f(
    const bf16* in0, const bf16* in1, const bf16* in2, const bf16* in3, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int n_warp = thread / 128;
  const int k_warp = (thread / 32) % 4;
  const int n_thread = (thread / 4) % 8;
  const int k_thread = thread % 4;
  const int n_thread_0 = n_thread % 2;
  const int n_thread_1 = n_thread / 2;
  const int m_in_thread = n_thread_0 * 4 + n_thread_1;
  const int m_in = m_in_thread;
  const int m_out_thread = k_thread;
  auto* ring_0 = shared_memory<Pack<bf16, 16>>(0);
  auto* ring_1 = shared_memory<Pack<bf16, 16>>(73728);
  #pragma unroll 1
  for (int stage = 0; stage < 9; ++stage) {
    const int turn_0 = stage;
    if ((turn_0 / 16) * 132 + block < 896) {
      const int k_step = turn_0 % 16;
      const int tile = (turn_0 / 16) * 132 + block;
      const int n = tile * 16 + n_warp * 8 + n_thread;
      const int k = k_step * 16 + k_warp * 4 + k_thread;
      copy_async_together<1>(&ring_0[stage * 256 + thread], in0, n * 4096 + k * 16);
      copy_async_together<1>(&ring_1[stage * 256 + thread], in1, n * 4096 + k * 16);
    }
    commit_copies();
  }
  auto* shared_0 = shared_memory<bf16>(147456);

  // Prologue
  {
    const int thread = thread_index();
    const int row_thread = thread / 32;
    const int col_thread = thread % 32;
    const int row = row_thread;
    Pack<bf16, 8> in2_0[16];
    #pragma unroll
    for (int col_u = 0; col_u < 16; ++col_u) {
      const int col = col_u * 32 + col_thread;
      in2_0[col_u] = load<8>(&in2[row * 4096 + col * 8]);
    }

    // Pass 1 of 2
    Sum<float> sum_0;
    #pragma unroll
    for (int col_u = 0; col_u < 16; ++col_u) {
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float mul_0 = in2_0[col_u][cv] * in2_0[col_u][cv];
        sum_0.add(mul_0);
      }
    }
    Team<32, 1, 256>::combine(sum_0);

    // Pass 2 of 2
    #pragma unroll
    for (int col_u = 0; col_u < 16; ++col_u) in2_0[col_u].pin();
    Pack<bf16, 8> in3_0[16];
    #pragma unroll
    for (int col_u = 0; col_u < 16; ++col_u) {
      const int col = col_u * 32 + col_thread;
      in3_0[col_u] = load<8>(&in3[col * 8]);
    }
    const float mul_1 = sum_0.value * 0.00024414062f;
    const float add_0 = mul_1 + 1e-06f;
    const float rsqrt_0 = rsqrt(add_0);
    #pragma unroll
    for (int col_u = 0; col_u < 16; ++col_u) {
      const int col = col_u * 32 + col_thread;
      float wide_0[8];
      #pragma unroll
      for (int cv = 0; cv < 8; ++cv) {
        const float mul_2 = in2_0[col_u][cv] * rsqrt_0;
        wide_0[cv] = mul_2;
      }
      const auto packed_0 = pack<bf16>(wide_0);
      const auto mul_3 = in3_0[col_u] * packed_0;
      write_shared<8>(shared_0, row * 4096 + col * 8, mul_3);
    }
  }
  auto* slots_0 = shared_memory<Dot<float>>(212992);
  auto* slots_1 = shared_memory<Dot<float>>(217088);
  sync_block();
  #pragma unroll 1
  for (int lap = 0; lap * 132 + block < 896; ++lap) {
    const int tile = lap * 132 + block;
    const int n = tile * 16 + n_warp * 8 + n_thread;
    Dot<float> dot_0[4];
    #pragma unroll 1
    for (int k_step = 0; k_step < 16; ++k_step) {
      const int k = k_step * 16 + k_warp * 4 + k_thread;
      const int stage = (lap * 16 + k_step) % 9;
      wait_for_copy_groups<8>();
      sync_warp();
      auto in0_0 = load_copied_together(&ring_0[stage * 256 + thread]);
      auto in1_0 = load_copied_together(&ring_1[stage * 256 + thread]);
      sync_warp();
      const int turn_1 = lap * 16 + k_step + 9;
      if ((turn_1 / 16) * 132 + block < 896) {
        const int k_step = turn_1 % 16;
        const int tile = (turn_1 / 16) * 132 + block;
        const int n = tile * 16 + n_warp * 8 + n_thread;
        const int k = k_step * 16 + k_warp * 4 + k_thread;
        copy_async_together<1>(&ring_0[stage * 256 + thread], in0, n * 4096 + k * 16);
        copy_async_together<1>(&ring_1[stage * 256 + thread], in1, n * 4096 + k * 16);
      }
      commit_copies();
      bf16 weights_0[2][16];
      #pragma unroll
      for (int kv = 0; kv < 16; ++kv) {
        weights_0[0][kv] = in0_0.raw(kv);
        weights_0[1][kv] = in1_0.raw(kv);
      }
      const auto weights_1 = pairs<bf16>(weights_0);
      bf16 rows_0[1][16];
      auto shared_0_0 = read_shared<16, 8>(shared_0, m_in * 4096 + k * 16);
      #pragma unroll
      for (int kv = 0; kv < 16; ++kv) rows_0[0][kv] = shared_0_0.raw(kv);
      const auto rows_1 = pairs<bf16>(rows_0);
      multiply(dot_0, weights_1, rows_1);
    }
    #pragma unroll
    for (int m_out_u = 0; m_out_u < 2; ++m_out_u) {
      Team<4, 32, 256>::publish(dot_0[m_out_u], slots_0 + (lap % 2) * 512 + m_out_u * 256);
      Team<4, 32, 256>::publish(dot_0[m_out_u + 2], slots_1 + (lap % 2) * 512 + m_out_u * 256);
    }
    sync_block();
    #pragma unroll
    for (int m_out_u = 0; m_out_u < 2; ++m_out_u) {
      dot_0[m_out_u] = Team<4, 32, 256>::collect(slots_0 + (lap % 2) * 512 + m_out_u * 256, false);
      dot_0[m_out_u + 2] = Team<4, 32, 256>::collect(slots_1 + (lap % 2) * 512 + m_out_u * 256, false);
    }
    if (k_warp == 0) {
      #pragma unroll
      for (int m_out_u = 0; m_out_u < 2; ++m_out_u) {
        const int m_out = m_out_u * 4 + m_out_thread;
        const float rounded_0 = round_to<bf16>(dot_0[m_out_u].value);
        const float silu_0 = fast_silu(rounded_0);
        const float rounded_1 = round_to<bf16>(silu_0);
        const float rounded_2 = round_to<bf16>(dot_0[m_out_u + 2].value);
        const float mul_4 = bf16_mul(rounded_1, rounded_2);
        store<1>(&out0[m_out * 14336 + n], repack<bf16>({mul_4}));
      }
    }
  }
}

}  // namespace fxf
