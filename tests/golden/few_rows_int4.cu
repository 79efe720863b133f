namespace fxf {

// Computes: rshift, bitwise_and, stack, view, to_copy, mul, add, t, mm
// Schedule: few_rows, tensor cores, 132 persistent blocks, a ring of 2 steps
//   batch: [] as 1 thread
//   m: [] as 1 thread
//   n: [4096] as 128 blocks x 2 warps x 2 unrolled x 8 threads
//   k: [32, 64] as all steps x 8 warps x 4 threads x 32 elements
extern "C" __global__ void __launch_bounds__(512, 1) fused_mm_rshift_bitwise_and_stack_ce24c3fcfffd(
    const u8* in0, const bf16* in1, const bf16* in2, const bf16* in3, bf16* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int n_warp = thread / 256;
  const int k_warp = (thread / 32) % 8;
  const int n_thread = (thread / 4) % 8;
  const int k_thread = thread % 4;
  const int m_out_thread = k_thread;
  const bool m_out_live = m_out_thread < 1;
  auto* ring_0 = shared_memory<Pack<u8, 32>>(0);
  auto* ring_1 = shared_memory<Pack<bf16, 1>>(65536);
  auto* ring_2 = shared_memory<Pack<bf16, 1>>(73728);
  #pragma unroll 1
  for (int stage = 0; stage < 2; ++stage) {
    const int turn_0 = stage;
    if ((turn_0 / 2) * 132 + block < 128) {
      const int k_step = turn_0 % 2;
      const int tile = (turn_0 / 2) * 132 + block;
      const int k = k_step * 32 + k_warp * 4 + k_thread;
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
        copy_async_together<1>(&ring_0[stage * 1024 + n_u * 512 + thread], in0, n * 2048 + k * 32);
      }
      const int k_0 = k / 2;
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
        copy_async_word(&ring_1[stage * 1024 + n_u * 512 + thread], in1, n * 32 + k_0);
      }
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
        copy_async_word(&ring_2[stage * 1024 + n_u * 512 + thread], in2, n * 32 + k_0);
      }
    }
    commit_copies();
  }
  auto* shared_0 = shared_memory<bf16>(81920);

  // Prologue
  {
    const int thread = thread_index();
    const int col = thread;
    auto in3_0 = load<8>(&in3[col * 8]);
    write_shared<8>(shared_0, col * 8, in3_0);
  }
  auto* slots_0 = shared_memory<Dot<float>>(90112);
  sync_block();
  #pragma unroll 1
  for (int lap = 0; lap * 132 + block < 128; ++lap) {
    const int tile = lap * 132 + block;
    Dot<float> dot_0[4];
    #pragma unroll 1
    for (int k_step = 0; k_step < 2; ++k_step) {
      const int k = k_step * 32 + k_warp * 4 + k_thread;
      const int stage = k_step % 2;
      wait_for_copy_groups<1>();
      sync_warp();
      Pack<u8, 32> in0_0[2];
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        in0_0[n_u] = load_copied_together(&ring_0[stage * 1024 + n_u * 512 + thread]);
      }
      Pack<bf16, 1> in1_0[2];
      const int k_1 = k / 2;
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
        in1_0[n_u] = load_copied_word(&ring_1[stage * 1024 + n_u * 512 + thread], n * 32 + k_1);
      }
      Pack<bf16, 1> in2_0[2];
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
        in2_0[n_u] = load_copied_word(&ring_2[stage * 1024 + n_u * 512 + thread], n * 32 + k_1);
      }
      sync_warp();
      const int turn_1 = lap * 2 + k_step + 2;
      if ((turn_1 / 2) * 132 + block < 128) {
        const int k_step = turn_1 % 2;
        const int tile = (turn_1 / 2) * 132 + block;
        const int k = k_step * 32 + k_warp * 4 + k_thread;
        #pragma unroll
        for (int n_u = 0; n_u < 2; ++n_u) {
          const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
          copy_async_together<1>(&ring_0[stage * 1024 + n_u * 512 + thread], in0, n * 2048 + k * 32);
        }
        const int k_2 = k / 2;
        #pragma unroll
        for (int n_u = 0; n_u < 2; ++n_u) {
          const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
          copy_async_word(&ring_1[stage * 1024 + n_u * 512 + thread], in1, n * 32 + k_2);
        }
        #pragma unroll
        for (int n_u = 0; n_u < 2; ++n_u) {
          const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
          copy_async_word(&ring_2[stage * 1024 + n_u * 512 + thread], in2, n * 32 + k_2);
        }
      }
      commit_copies();
      Field weights_0[2][64];
      bf16 weights_1[2][64];
      bf16 weights_2[2][64];
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        #pragma unroll
        for (int kv = 0; kv < 32; ++kv) {
          weights_0[n_u][kv * 2] = field(in0_0[n_u], kv, 4);
          weights_0[n_u][kv * 2 + 1] = field(in0_0[n_u], kv, 0);
          weights_1[n_u][kv * 2] = in1_0[n_u].raw(0);
          weights_1[n_u][kv * 2 + 1] = in1_0[n_u].raw(0);
          weights_2[n_u][kv * 2] = in2_0[n_u].raw(0);
          weights_2[n_u][kv * 2 + 1] = in2_0[n_u].raw(0);
        }
      }
      const auto weights_3 = ((pairs<bf16, 4, false, 0>(weights_0) * pairs<bf16>(weights_1)) + pairs<bf16>(weights_2));
      bf16 rows_0[1][64];
      auto shared_0_0 = read_shared<64, 8>(shared_0, k * 64);
      #pragma unroll
      for (int kv = 0; kv < 32; ++kv) {
        rows_0[0][kv * 2] = shared_0_0.raw(kv * 2);
        rows_0[0][kv * 2 + 1] = shared_0_0.raw(kv * 2 + 1);
      }
      const auto rows_1 = pairs<bf16>(rows_0);
      multiply(dot_0, weights_3, rows_1);
    }
    #pragma unroll
    for (int n_u = 0; n_u < 2; ++n_u) {
      Team<8, 32, 512>::publish(dot_0[n_u * 2], slots_0 + (lap % 2) * 1024 + n_u * 512);
    }
    sync_block();
    #pragma unroll
    for (int n_u = 0; n_u < 2; ++n_u) {
      dot_0[n_u * 2] = Team<8, 32, 512>::collect(slots_0 + (lap % 2) * 1024 + n_u * 512, false);
    }
    if (k_warp == 0) {
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        const int n = tile * 32 + n_warp * 16 + n_u * 8 + n_thread;
        if (m_out_live) store_one(&out0[n], dot_0[n_u * 2].value);
      }
    }
  }
}

}  // namespace fxf
