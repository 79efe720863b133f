// Large matmuls on sm_90: a warpgroup multiplies a tile, and each of its warps then has strips of 16 rows to finish.
// schedule/panels.py explains the words.
namespace fxf {

// 64 x 64 elements of an operand, in lines of 128 bytes that are swizzled. A line runs along k if the operand is
// K-major, and across k if it is MN-major.
struct Panel {
  u16 elements[64 * 64];
};

constexpr bool K_MAJOR = false, MN_MAJOR = true;

// A warpgroup's product of SLABS panels of the left operand with PANELS of the right, which follow them in memory.
template <class T, int SLABS, int PANELS, bool LEFT, bool RIGHT>
struct Sums {
  float values[SLABS][PANELS * 32];

  // Starts one step of 64 along k.
  FXF_DEVICE void start_step(const Panel* panels, bool adds) {
    const u32 first = (hardware::shared_address(panels) & 0x3ffff) / 16;
    hardware::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        hardware::wgmma<element::same<T, bf16>, LEFT, RIGHT>(values[slab], descriptor<LEFT>(first, slab, k),
                                                            descriptor<RIGHT>(first, SLABS, k), adds || k > 0);
      }
    }
    hardware::wgmma_commit();
  }

  FXF_DEVICE void wait() {
    hardware::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < SLABS * PANELS * 32; ++i) hardware::pin(values[i / (PANELS * 32)][i % (PANELS * 32)]);
  }

  // Where wgmma finds the k-th 16 of a panel, in units of 16 bytes. Bits 0 to 13 are the address, 16 to 29 the distance
  // to the next panel, 32 to 45 that to the next eight lines, and 62 says that lines are swizzled.
  template <bool MAJOR>
  static FXF_DEVICE u64 descriptor(u32 first, int panel, int k) {
    constexpr u32 PANEL = sizeof(Panel) / 16;
    const u32 low = first + panel * PANEL + (MAJOR == MN_MAJOR ? 128 * k + (PANEL << 16) : 2 * k + (1 << 16));
    return static_cast<u64>(1 << 30 | 1024 / 16) << 32 | low;
  }
};

// Two neighbours of a panel's 64 biases, for each lane. They are asked for before the sums, and arrive meanwhile.
template <class T>
struct Bias {
  Pack<T, 1> even, odd;
};

template <class T, class Index>
FXF_DEVICE Bias<T> load_bias(const T* first, Index count) {
  const int column = thread_index() % 32 * 2;
  return {load<1>(first + column, column < count), load<1>(first + column + 1, column + 1 < count)};
}

// 64 columns of a tile, rounded as the matmul's result is. That halves the registers, and what passes through a strip.
template <class T, int SLABS>
struct Rounded {
  u32 pairs[SLABS][16];

  // Writes the warp's 16 rows of the first slab to its strip, whose rows are PITCH apart, and moves the next slab up.
  template <int PITCH>
  FXF_DEVICE void pop_into(T* strip) {
    const u32 lane = thread_index() % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) hardware::store_matrices(strip + lane % 16 * PITCH + lane / 16 * 8 + 16 * i, pairs[0] + 4 * i);
#pragma unroll
    for (int i = 0; i < 16 * (SLABS - 1); ++i) pairs[i / 16][i % 16] = pairs[i / 16 + 1][i % 16];
  }
};

template <int PANEL, class T, int SLABS, int PANELS, bool LEFT, bool RIGHT, class... Biases>
FXF_DEVICE Rounded<T, SLABS> rounded(const Sums<T, SLABS, PANELS, LEFT, RIGHT>& sums, const Biases&... bias) {
  Rounded<T, SLABS> result;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    Pack<T, 2> added = {};
    ((added.words[0] = shuffle(bias.even.words[0] | bias.odd.words[0] << 16, 4 * j + thread_index() % 4)), ...);
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const float* pair = &sums.values[i / 2][32 * PANEL + 4 * j + i % 2 * 2];
      result.pairs[i / 2][2 * j + i % 2] = sizeof...(bias) ? element::round_pair<T>(pair[0] + added[0], pair[1] + added[1])
                                                           : element::round_pair<T>(pair[0], pair[1]);
    }
  }
  return result;
}

// Which of its warpgroup's strips a warp has.
FXF_DEVICE int warp_in_group() { return thread_index() >> 5 & 3; }

// A tile's place. Tiles run down BAND rows of tiles and then across, so that blocks share their operands in L2.
template <class Index>
struct TilePlace {
  Index matrix, row, column;
};

template <class Index, u32 BAND>
FXF_DEVICE TilePlace<Index> place_tile(u32 tile, u32 rows, u32 columns) {
  const u32 within = tile % (rows * columns), band = within / (BAND * columns) * BAND, place = within - band * columns;
  const u32 height = rows - band < BAND ? rows - band : BAND;
  const TilePlace<Index> found = {Index(tile / (rows * columns)), Index(band + place % height), Index(place / height)};
  if (found.matrix < 0 || found.row < 0 || found.column < 0) __builtin_unreachable();  // spares divisions their signs
  return found;
}

// The block of 384 threads in which TMA feeds the tensor cores, through a ring of STAGES steps of PANELS panels.
//
// Warpgroup 0 is the producer, in which one thread asks for each step. Warpgroups 1 and 2 are consumers. They take the
// block's tiles by turns, so that one multiplies while the other finishes its strips.
template <int STAGES, int PANELS>
struct Pipeline {
  struct Memory {
    Panel panels[STAGES][PANELS];
    Mbarrier full[STAGES], empty[STAGES], turn[2];
  };

  Memory* memory;
  int warp;
  u32 stage = 0, phase = 0, previous = 0, turn_phase;

  FXF_DEVICE explicit Pipeline(void* shared) : memory(static_cast<Memory*>(shared)) {
    warp = shuffle(thread_index() / 32, 0);  // tells ptxas that the lanes agree, so descriptors get uniform registers
    turn_phase = consumer() ^ 1;
    if (thread_index() == 0) {
      for (int i = 0; i < STAGES; ++i) hardware::init_barrier(memory->full + i, 1);
      for (int i = 0; i < STAGES; ++i) hardware::init_barrier(memory->empty + i, 4);
      for (int i = 0; i < 2; ++i) hardware::init_barrier(memory->turn + i, 4);
      hardware::fence_async_proxy();
    }
    sync_block();
  }

  FXF_DEVICE int consumer() const { return warp / 4 - 1; }
  FXF_DEVICE bool is_producer() const { return warp < 4; }

  // Gives the consumers its registers, and says whether this is the one thread that copies.
  FXF_DEVICE bool start_producing() {
    hardware::give_up_registers<40>();
    return warp == 0 && hardware::is_elected();
  }

  // Waits until the next stage is free, and opens it for so many panels.
  FXF_DEVICE void begin_step(int panels) {
    hardware::wait_for_phase(memory->empty + stage, phase ^ 1);
    hardware::arrive_expecting(memory->full + stage, panels * sizeof(Panel));
    advance();
  }

  FXF_DEVICE void copy(int panel, const TensorMap& map, int matrix, int line, int element) {
    hardware::copy_box(memory->panels[previous] + panel, map, element, line, matrix, memory->full + previous);
  }

  // `steps` is what a tile takes, in all its matmuls.
  FXF_DEVICE void start_consuming(u32 steps) {
    hardware::claim_registers<232>();
    if (consumer() == 1) skip(steps);
  }

  FXF_DEVICE void take_turn() {
    hardware::wait_for_phase(memory->turn + consumer(), turn_phase);
    turn_phase ^= 1;
  }

  // Starts every step, and frees each stage as soon as the step after it is under way.
  template <class Product>
  FXF_DEVICE void multiply(Product& sums, int steps) {
    start_step(sums, false);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const u32 before = previous;
      start_step(sums, true);
      hardware::wgmma_wait<1>();
      signal(memory->empty + before);
    }
  }

  FXF_DEVICE void pass_turn(u32 steps) {
    signal(memory->turn + (consumer() ^ 1));
    skip(steps);
  }

  template <class Product>
  FXF_DEVICE void finish(Product& sums) {
    sums.wait();
    signal(memory->empty + previous);
  }

 private:
  template <class Product>
  FXF_DEVICE void start_step(Product& sums, bool adds) {
    hardware::wait_for_phase(memory->full + stage, phase);
    sums.start_step(memory->panels[stage], adds);
    advance();
  }

  FXF_DEVICE void signal(Mbarrier* barrier) {
    if (thread_index() % 32 == 0) hardware::arrive(barrier);
  }

  FXF_DEVICE void advance() {
    previous = stage;
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  // Passes over the stages of the other consumer's tile.
  FXF_DEVICE void skip(u32 steps) {
    stage += steps;
    phase ^= stage / STAGES % 2;
    stage %= STAGES;
  }
};

// Fills a panel with the 128 threads of a block, W elements at a time, from a matrix that TMA cannot take or that is
// too small for it. So many `lines` and `elements` lie within the matrix, and the rest become zeros.
template <int W, class Index, class T>
FXF_DEVICE void copy_panel(Panel* panel, const T* first, Index stride, Index lines, Index elements) {
  constexpr int N = W > 1 ? W : 2, ACROSS = 64 / N, DOWN = 128 / ACROSS;
  const int top = thread_index() / ACROSS, column = thread_index() % ACROSS * N;
  const auto place = [=](int i) { return element::swizzled<Pack<T, N>>(panel, ((top + i * DOWN) * 64 + column) * 2); };
  const auto is_inside = [=](int i, int shift) { return top + i * DOWN < lines && column + shift < elements; };
  const T* source = first + top * stride + column;
  if constexpr (W > 1) {
#pragma unroll
    for (int i = 0; i < 64 / DOWN; ++i) {
      if (is_inside(i, 0)) copy_async(place(i), source + i * DOWN * stride);
      else store_shared(place(i), Pack<T, N>{});
    }
  } else {  // less than `cp.async` copies
    Pack<T, 1> halves[64 / DOWN][2];
#pragma unroll
    for (int i = 0; i < 128 / DOWN; ++i) halves[i / 2][i % 2] = load<1>(source + i / 2 * DOWN * stride + i % 2, is_inside(i / 2, i % 2));
#pragma unroll
    for (int i = 0; i < 64 / DOWN; ++i) store_shared(place(i), Pack<T, 2>{{halves[i][0].words[0] | halves[i][1].words[0] << 16}});
  }
}

// One whole step on panels that the block has just copied. They are free again afterwards.
template <class Product>
FXF_DEVICE void multiply_copied(Product& sums, const Panel* panels, bool adds) {
  wait_for_copies();
  hardware::fence_async_proxy();
  sync_block();
  sums.start_step(panels, adds);
  sums.wait();
  sync_block();
}

}  // namespace fxf
