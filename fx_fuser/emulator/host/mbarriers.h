// mbarriers, and the order that they give to what warps and TMA do.
//
// Each thread has a vector clock: for each warp and each mbarrier, the latest of its events that the thread knows to be
// over. An arrival passes the thread's clock to the barrier, and a wait takes the clock of the phase that ended.
namespace {

constexpr int MAX_WARPS = 32, MAX_MBARRIERS = 32;

struct Clock {
  Time warps[MAX_WARPS];
  Time phases[MAX_MBARRIERS];  // how many have ended

  void learn(const Clock& other) {
    for (int i = 0; i < MAX_WARPS; ++i) warps[i] = std::max(warps[i], other.warps[i]);
    for (int i = 0; i < MAX_MBARRIERS; ++i) phases[i] = std::max(phases[i], other.phases[i]);
  }
};

struct Mbarrier {
  int offset;
  int arrivals;
  int awaited;  // in this phase
  long bytes;
  Time phase;
  Clock open, ended;
  std::vector<Thread*> waiting;
};

// Those of the running cluster, which is one block wherever they are used.
std::vector<Mbarrier> mbarriers;
std::vector<Clock> clocks;

Clock& own_clock() { return clocks[current->index]; }

int mbarrier_number(const void* p) {
  const int offset = shared_offset("mbarrier", p, 8, 8);
  for (size_t i = 0; i < mbarriers.size(); ++i) {
    if (mbarriers[i].offset != offset) continue;
    const SharedByte& byte = current->block->history[offset];
    if (races_with(byte.writer, byte.write)) fault("missing sync_block: used the mbarrier at %d before it is set up", offset);
    return i;
  }
  fault("used shared byte %d as an mbarrier, which nothing has set up", offset);
}

void end_phase_if_complete(int number) {
  Mbarrier& barrier = mbarriers[number];
  if (barrier.awaited || barrier.bytes) return;
  barrier.awaited = barrier.arrivals;
  barrier.open.phases[number] = ++barrier.phase;
  barrier.ended = barrier.open;
  // They go to the bottom of the stack, so a producer runs as far ahead as it may.
  ready.insert(ready.begin(), barrier.waiting.begin(), barrier.waiting.end());
  barrier.waiting.clear();
}

}  // namespace

void fxf_init_barrier(const void* p, int arrivals) {
  if (launch->cluster > 1) fault("the emulator has no mbarriers in clusters");
  if (mbarriers.size() == MAX_MBARRIERS) fault("the emulator has room for %d mbarriers", MAX_MBARRIERS);
  if (mbarriers.empty()) clocks.assign(launch->threads, {});
  fxf_write_shared(p, 8, 8);
  mbarriers.push_back({shared_offset("mbarrier", p, 8, 8), arrivals, arrivals});
}

void fxf_arrive(const void* p, int expected_bytes) {
  const int number = mbarrier_number(p);
  Mbarrier& barrier = mbarriers[number];
  if (--barrier.awaited < 0) fault("too many arrivals at the mbarrier at %d", barrier.offset);
  barrier.bytes += expected_bytes;
  own_clock().warps[current->index / 32] = ++now;
  barrier.open.learn(own_clock());
  end_phase_if_complete(number);
}

void fxf_wait_for_phase(const void* p, unsigned parity, int line) {
  const int number = mbarrier_number(p);
  while (mbarriers[number].phase % 2 == parity) {
    mbarriers[number].waiting.push_back(current);
    current->status = Status::AT_MBARRIER;
    current->line = line;
    suspend();
    current->status = Status::RUNNING;
  }
  own_clock().learn(mbarriers[number].ended);
}
