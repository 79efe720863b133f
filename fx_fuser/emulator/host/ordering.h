// Which stores to global memory a thread is sure to see. Within a cluster a barrier orders them.
// Between clusters it takes: store, fence, atomic in the writer; then atomic, fence, load in the
// reader. Different threads of a block may take the steps, if barriers lie between them.
namespace {

// The last store to an element in this launch.
struct Store {
  Time time;  // 0 if there was none
  int block;
  int16_t thread;
  bool first;  // the element held no value before the launch
};

// The times before which a block's stores have been fenced and then signalled by an atomic.
struct Released {
  Time by_all;
  std::vector<Time> by_thread;
};

std::vector<Released> released;  // by block, as far as any has released something

void raise_to(Time& time, Time least) { time = std::max(time, least); }

Released& released_by(int block) {
  if (released.size() <= static_cast<size_t>(block)) released.resize(block + 1);
  return released[block];
}

void start_ordering(Block& block) {
  block.counted = block.signalled = block.acquired = false;
  block.fenced_since_barrier = block.signalled_since_barrier = false;
  block.fenced_block = block.fenced_cluster = 0;
  block.fenced_threads.clear();
}

// A barrier passes what each thread has done on to the rest of its block.
void spread_ordering(Block& block) {
  block.signalled |= block.signalled_since_barrier;
  if (!block.fenced_since_barrier) return;
  block.fenced_since_barrier = false;
  block.fenced_threads.resize(launch->threads);
  for (int i = 0; i < launch->threads; ++i) {
    const Thread& thread = block.threads[i];
    block.fenced_threads[i] = thread.fenced;
    block.acquired |= thread.acquired;
    raise_to(block.fenced_block, thread.fenced_block);
    raise_to(block.fenced_cluster, thread.fenced_cluster);
  }
}

// Called at every atomic.
void release_fenced_stores() {
  Block& block = *current->block;
  current->signalled = block.signalled_since_barrier = true;
  if (!current->fenced && !block.fenced_block) return;
  for (const Block& peer : cluster.blocks) {
    raise_to(released_by(peer.index).by_all, std::max(current->fenced_cluster, block.fenced_cluster));
  }
  Released& mine = released_by(block.index);
  raise_to(mine.by_all, std::max(current->fenced_block, block.fenced_block));
  mine.by_thread.resize(launch->threads);
  raise_to(mine.by_thread[current->index], current->fenced);
  for (size_t i = 0; i < block.fenced_threads.size(); ++i) raise_to(mine.by_thread[i], block.fenced_threads[i]);
  block.fenced_threads.clear();
}

bool is_released(const Store& store) {
  const Released& theirs = released_by(store.block);
  return store.time < theirs.by_all || (!theirs.by_thread.empty() && store.time < theirs.by_thread[store.thread]);
}

// A kernel that writes in place may load an element that another thread overwrites, and discard it.
// So a load is taken to need a store only if the element held nothing before, or if the reader's
// block has been counted, as blocks are to find the last one.
void require_visible(const Store& store) {
  const Block& block = *current->block;
  if (!store.first && !block.counted) return;
  if (store.block == block.index) {
    if (store.thread == current->index || store.time < block.barrier) return;
    fault("missing sync_block: read global memory that thread %d has written since the last barrier", store.thread);
  }
  if (store.time >= cluster.start && store.time < cluster.barrier) return;
  if (!is_released(store)) {
    fault("missing fence: read what block %d, thread %d wrote with no fence and atomic after it", store.block,
          store.thread);
  }
  if (!current->acquired && !block.acquired) {
    fault("missing fence: read what block %d wrote with no atomic and fence before the read", store.block);
  }
}

}  // namespace

void fxf_fence() {
  Block& block = *current->block;
  current->fenced = ++now;
  current->fenced_block = block.barrier;
  current->fenced_cluster = cluster.barrier;
  current->acquired |= current->signalled || block.signalled;
  block.fenced_since_barrier = true;
}
