// Which stores to global memory a thread is sure to see: its own, and those of its block or its
// cluster that a barrier has followed. Nothing orders two clusters within one launch.
namespace {

// The last store to an element in this launch.
struct Store {
  Time time;  // 0 if there was none
  int block;
  int16_t thread;
  bool first;  // the element held no value before the launch
};

// Faults if the current thread needs this store and may not see it. A kernel that writes in place may
// load an element that another thread overwrites, and discard it, so a load is taken to need a store
// only if the element held nothing before.
void require_visible(const Store& store) {
  const Block& block = *current->block;
  if (!store.first) return;
  if (store.block == block.index) {
    if (store.thread == current->index || store.time < block.barrier) return;
    fault("missing sync_block: read global memory that thread %d has written since the last barrier", store.thread);
  }
  if (store.time < cluster.start) {
    fault("race between blocks: read global memory that block %d wrote in the same launch", store.block);
  }
  if (store.time >= cluster.barrier) {
    fault("missing sync_cluster: read global memory that block %d has written since the last barrier", store.block);
  }
}

}  // namespace
