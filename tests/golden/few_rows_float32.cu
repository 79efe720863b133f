namespace fxf {

// Computes: addmm
// Schedule: few_rows, 132 persistent blocks, a ring of 4 steps
//   batch: [] as 1 thread
//   m: [2] as 2 unrolled
//   n: [3072] as 3 blocks x 4 warps x 2 unrolled x 32 threads x 4 elements
//   k: [768] as all steps x 24 blocks x 2 warps x 2 unrolled
extern "C" __global__ void __launch_bounds__(256, 2) fused_addmm_7ed91b69cfc9(
    const float* in0, const float* in1, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int n_warp = thread / 64;
  const int k_warp = (thread / 32) % 2;
  const int n_thread = thread % 32;
  auto* ring_0 = shared_memory<Pack<float, 4>>(0);
  #pragma unroll 1
  for (int stage = 0; stage < 4; ++stage) {
    const int turn_0 = stage;
    if ((turn_0 / 8) * 132 + block < 72) {
      const int k_step = turn_0 % 8;
      const int tile = (turn_0 / 8) * 132 + block;
      const int n_block = tile / 24;
      const int k_block = tile % 24;
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        const int n = n_block * 256 + n_warp * 64 + n_u * 32 + n_thread;
        #pragma unroll
        for (int k_u = 0; k_u < 2; ++k_u) {
          const int k = k_step * 96 + k_block * 4 + k_warp * 2 + k_u;
          copy_async<4, 4>(&ring_0[stage * 1024 + n_u * 512 + k_u * 256 + thread], &in0[k * 3072 + n * 4]);
        }
      }
    }
    commit_copies();
  }
  auto* shared_0 = shared_memory<float>(65536);

  // Prologue
  {
    const int thread = thread_index();
    Pack<float, 4> in1_0[2];
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      const bool col_live = col_u * 256 + thread < 384;
      const int col = col_live ? col_u * 256 + thread : 383;
      in1_0[col_u] = load<4>(&in1[col * 4]);
    }
    #pragma unroll
    for (int col_u = 0; col_u < 2; ++col_u) {
      const bool col_live = col_u * 256 + thread < 384;
      const int col = col_live ? col_u * 256 + thread : 383;
      float shared_0_0[4];
      #pragma unroll
      for (int cv = 0; cv < 4; ++cv) shared_0_0[cv] = in1_0[col_u][cv];
      if (col_live) write_shared<4>(shared_0, col * 4, pack<float>(shared_0_0));
    }
  }
  auto* slots_0 = shared_memory<Dot<float>>(71680);
  sync_block();
  #pragma unroll 1
  for (int lap = 0; lap * 132 + block < 72; ++lap) {
    const int tile = lap * 132 + block;
    const int n_block = tile / 24;
    const int k_block = tile % 24;
    Dot<float> dot_0[16];
    #pragma unroll 1
    for (int k_step = 0; k_step < 8; ++k_step) {
      const int stage = k_step % 4;
      wait_for_copy_groups<3>();
      Pack<float, 4> in0_0[2][2];
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        #pragma unroll
        for (int k_u = 0; k_u < 2; ++k_u) {
          in0_0[n_u][k_u] = load_shared(&ring_0[stage * 1024 + n_u * 512 + k_u * 256 + thread]);
        }
      }
      const int turn_1 = lap * 8 + k_step + 4;
      if ((turn_1 / 8) * 132 + block < 72) {
        const int k_step = turn_1 % 8;
        const int tile = (turn_1 / 8) * 132 + block;
        const int n_block = tile / 24;
        const int k_block = tile % 24;
        #pragma unroll
        for (int n_u = 0; n_u < 2; ++n_u) {
          const int n = n_block * 256 + n_warp * 64 + n_u * 32 + n_thread;
          #pragma unroll
          for (int k_u = 0; k_u < 2; ++k_u) {
            const int k = k_step * 96 + k_block * 4 + k_warp * 2 + k_u;
            copy_async<4, 4>(&ring_0[stage * 1024 + n_u * 512 + k_u * 256 + thread], &in0[k * 3072 + n * 4]);
          }
        }
      }
      commit_copies();
      Pack<float, 1> shared_0_1[2][2];
      #pragma unroll
      for (int m_u = 0; m_u < 2; ++m_u) {
        const int m = m_u;
        #pragma unroll
        for (int k_u = 0; k_u < 2; ++k_u) {
          const int k = k_step * 96 + k_block * 4 + k_warp * 2 + k_u;
          shared_0_1[m_u][k_u] = read_shared<1>(shared_0, m * 768 + k);
        }
      }
      #pragma unroll
      for (int m_u = 0; m_u < 2; ++m_u) {
        #pragma unroll
        for (int n_u = 0; n_u < 2; ++n_u) {
          #pragma unroll
          for (int k_u = 0; k_u < 2; ++k_u) {
            #pragma unroll
            for (int nv = 0; nv < 4; ++nv) {
              dot_0[8 * m_u + 4 * n_u + nv].add(shared_0_1[m_u][k_u][0], in0_0[n_u][k_u][nv]);
            }
          }
        }
      }
    }
    #pragma unroll
    for (int m_u = 0; m_u < 2; ++m_u) {
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        #pragma unroll
        for (int nv = 0; nv < 4; ++nv) {
          Team<2, 32, 256>::publish(dot_0[8 * m_u + 4 * n_u + nv], slots_0 + (lap % 2) * 4096 + m_u * 2048 + n_u * 1024 + nv * 256);
        }
      }
    }
    sync_block();
    #pragma unroll
    for (int m_u = 0; m_u < 2; ++m_u) {
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        #pragma unroll
        for (int nv = 0; nv < 4; ++nv) {
          dot_0[8 * m_u + 4 * n_u + nv] = Team<2, 32, 256>::collect(slots_0 + (lap % 2) * 4096 + m_u * 2048 + n_u * 1024 + nv * 256, false);
        }
      }
    }
    #pragma unroll
    for (int m_u = 0; m_u < 2; ++m_u) {
      const int m = m_u;
      #pragma unroll
      for (int n_u = 0; n_u < 2; ++n_u) {
        const int n = n_block * 256 + n_warp * 64 + n_u * 32 + n_thread;
        float out0_0[4];
        #pragma unroll
        for (int nv = 0; nv < 4; ++nv) out0_0[nv] = dot_0[8 * m_u + 4 * n_u + nv].value;
        if (k_warp == 0) store<4>(&out0[k_block * 6144 + m * 3072 + n * 4], pack<float>(out0_0));
      }
    }
  }
}

}  // namespace fxf

namespace fxf {

// Computes: addmm
// Schedule: reduction
//   row: [24] as 32 threads
//   col: [2, 3072] as 192 blocks x 8 threads x 4 elements
extern "C" __global__ void __launch_bounds__(256, 4) fused_addmm_92a39e4447e7(
    const float* in0, const float* in1, float* out0) {
  await_predecessor();
  const int block = block_index();
  const int thread = thread_index();
  const int row_thread = thread / 8;
  const int col_thread = thread % 8;
  const bool row_live = row_thread < 24;
  const int row = row_live ? row_thread : 23;
  const int col = block * 8 + col_thread;
  Dot<float> dot_0[4];
  auto in0_0 = load<4>(&in0[row * 6144 + col * 4]);
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) if (row_live) dot_0[cv].merge({in0_0[cv]});
  auto* slots_0 = shared_memory<Dot<float>>(0);
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) Team<32, 8, 256>::publish(dot_0[cv], slots_0 + cv * 64);
  auto* totals_0 = shared_memory<Dot<float>>(1024);
  sync_block();
  Team<32, 8, 256>::add_up<4>(slots_0, totals_0);
  sync_block();
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) dot_0[cv] = Team<32, 8, 256>::total(totals_0, cv);
  const int col_0 = col % 768;
  auto in1_0 = load<4>(&in1[col_0 * 4]);
  float out0_0[4];
  #pragma unroll
  for (int cv = 0; cv < 4; ++cv) {
    const float add_0 = dot_0[cv].value + in1_0[cv];
    out0_0[cv] = add_0;
  }
  if (row_thread == 0) store<4>(&out0[col * 4], pack<float>(out0_0));
}

}  // namespace fxf
