// Runs a grid, one cluster after another.
#include <mutex>

namespace {

constexpr int MAX_CLUSTER = 16;
constexpr int MAX_SHARED_BYTES = 256 << 10;

alignas(16) char shared_memories[MAX_CLUSTER][MAX_SHARED_BYTES];

void start_cluster(int first_block) {
  cluster.start = cluster.barrier = ++now;
  cluster.arrived = 0;
  for (int rank = 0; rank < launch->cluster; ++rank) {
    Block& block = cluster.blocks[rank];
    block.index = first_block + rank;
    block.threads = &cluster.threads[rank * launch->threads];
    block.shared = shared_memories[rank];
    block.barrier = now;
    block.arrived = 0;
    std::fill_n(block.arrived_in_warp, 32, 0);
    std::fill_n(block.warp_barriers, 32, now);
    for (int i = 0; i < launch->threads; ++i) block.threads[i] = {&block, i, Status::RUNNING};
    start_shared_memory(block);
  }
  start_tensor_cores();
  started = 0;
  switch_to(cluster.threads[0]);
}

void check_finished_cluster() {
  require_all_exited();
  require_no_products();
  for (Block& block : cluster.blocks) require_no_peer_readers(block);
}

// A step comes back either by returning or through `launcher`.
[[gnu::noinline]] void run_step(void (*step)()) {
  if (outcome == FINISHED) {
    if (!_setjmp(launcher)) step();
  }
}

}  // namespace

// Launches from several host threads take turns.
extern "C" Outcome fxf_launch(Launch* request) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  [[maybe_unused]] const HarmlessDivision harmless_division;

  launch = request;
  outcome = FINISHED;
  now = 0;
  cluster.blocks.resize(launch->cluster);
  cluster.threads.resize(launch->cluster * launch->threads);
  ready.clear();
  idle_fibers.clear();
  for (Fiber& fiber : fibers) idle_fibers.push_back(&fiber);

  for (int block = 0; block < launch->blocks && outcome == FINISHED; block += launch->cluster) {
    start_cluster(block);
    run_step(run_next);
    run_step(check_finished_cluster);
  }
  forget_touched_regions();
  return outcome;
}
