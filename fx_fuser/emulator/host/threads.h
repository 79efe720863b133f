// Runs the threads of a cluster on fibers. A fiber runs one thread after another, and only a thread
// that has to wait keeps its fiber, so a kernel with no barrier or shuffle never switches.
#include <sys/mman.h>
#include <ucontext.h>

#include <deque>

namespace {

constexpr size_t STACK_BYTES = 512 << 10;
constexpr size_t GUARD_BYTES = 64 << 10;

// Switching with _setjmp and _longjmp avoids the system call that swapcontext makes.
struct Fiber {
  jmp_buf start;
};

std::deque<Fiber> fibers;  // kept from launch to launch
std::vector<Fiber*> idle_fibers;
std::vector<Thread*> ready;  // a stack, so that a warp runs on while its frames are in the cache
size_t started;

[[noreturn]] void start_new_fiber();

[[noreturn]] void run_next() {
  if (!ready.empty()) {
    switch_to(*ready.back());
    ready.pop_back();
    _longjmp(*current->resume, 1);
  }
  if (started == cluster.threads.size()) _longjmp(launcher, 1);
  if (idle_fibers.empty()) start_new_fiber();
  Fiber* fiber = idle_fibers.back();
  idle_fibers.pop_back();
  _longjmp(fiber->start, 1);
}

void run_fiber() {
  Fiber* volatile fiber = &fibers.emplace_back();
  _setjmp(fiber->start);
  while (ready.empty() && started < cluster.threads.size()) {
    switch_to(cluster.threads[started++]);
    launch->call(launch->arguments);
    current->status = Status::EXITED;
  }
  idle_fibers.emplace_back() = fiber;
  run_next();
}

void start_new_fiber() {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE)) fault("the emulator cannot map another stack");
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES - fibers.size() % 61 * 1088;  // spreads the frames over the cache's sets
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
  abort();
}

const char* describe(Status status) {
  switch (status) {
    case Status::AT_SHUFFLE: return "a shuffle";
    case Status::AT_BLOCK_BARRIER: return "sync_block";
    case Status::AT_MBARRIER: return "an mbarrier";
    default: return "sync_cluster";
  }
}

[[noreturn]] void report_divergence(const Thread& other) {
  char place[64] = "has exited";
  if (other.status != Status::EXITED) sprintf(place, "waits at %s on line %d", describe(other.status), other.line);
  fault("divergent threads: this one waits at %s on line %d, but block %d, thread %d %s", describe(current->status),
        current->line, other.block->index, other.index, place);
}

struct Group {
  Thread* first;
  int size;

  Thread* begin() const { return first; }
  Thread* end() const { return first + size; }
};

// The threads that the current one waits for.
Group awaited() {
  switch (current->status) {
    case Status::AT_SHUFFLE: return {current - current->index % 32, 32};
    case Status::AT_BLOCK_BARRIER: return {current->block->threads, launch->threads};
    default: return {cluster.threads.data(), static_cast<int>(cluster.threads.size())};
  }
}

void require_converged(Group group) {
  for (const Thread& other : group) {
    const bool same_type = current->status != Status::AT_SHUFFLE || other.bytes == current->bytes;
    if (other.status != current->status || other.line != current->line || !same_type) report_divergence(other);
  }
}

// Runs other threads until this one is made ready again.
void suspend() {
  jmp_buf resume;
  current->resume = &resume;
  if (!_setjmp(resume)) run_next();
}

// Suspends the current thread until its group has arrived. The last to arrive calls `complete`.
template <class Complete>
void meet(Status status, int line, int& arrived, Complete complete) {
  current->status = status;
  current->line = line;
  const Group group = awaited();
  if (++arrived == group.size) {
    arrived = 0;
    require_converged(group);
    complete(group);
    for (int i = group.size - 1; i >= 0; --i) {
      group.first[i].status = Status::RUNNING;
      ready.push_back(group.first + i);
    }
  }
  suspend();
}

void pass_barrier(Block& block) { block.barrier = now; }

// Once nothing can run, a thread that still waits has lost a member of its group.
void require_all_exited() {
  for (Thread& thread : cluster.threads) {
    if (thread.status == Status::EXITED) continue;
    switch_to(thread);
    if (thread.status == Status::AT_MBARRIER) fault("deadlock: nothing ends the phase awaited on line %d", thread.line);
    require_converged(awaited());
  }
}

}  // namespace

void fxf_sync_warp(int line) {
  const int warp = current->index / 32;
  current->bytes = 0;
  meet(Status::AT_SHUFFLE, line, current->block->arrived_in_warp[warp],
       [=](Group) { current->block->warp_barriers[warp] = ++now; });
}

void fxf_converge(int line) {
  current->bytes = 0;
  meet(Status::AT_SHUFFLE, line, current->block->arrived_in_warp[current->index / 32], [](Group) {});
}

void fxf_sync_block(int line) {
  meet(Status::AT_BLOCK_BARRIER, line, current->block->arrived, [](Group) {
    ++now;
    pass_barrier(*current->block);
  });
}

void fxf_sync_cluster(int line) {
  meet(Status::AT_CLUSTER_BARRIER, line, cluster.arrived, [](Group) {
    cluster.barrier = ++now;
    for (Block& block : cluster.blocks) pass_barrier(block);
  });
}

void fxf_shuffle(const void* mine, void* result, int bytes, int lane, int line) {
  const int warp = current->index / 32;
  if (warp == launch->threads / 32) fault("divergent threads: a shuffle in a warp of %d lanes", launch->threads % 32);
  current->offered = mine;
  current->result = result;
  current->bytes = bytes;
  current->source_lane = lane;
  meet(Status::AT_SHUFFLE, line, current->block->arrived_in_warp[warp], [](Group lanes) {
    for (const Thread& thread : lanes) {
      const bool all = thread.source_lane == FXF_ALL_LANES;
      char* result = static_cast<char*>(thread.result);
      for (const Thread& source : all ? lanes : Group{lanes.first + thread.source_lane, 1}) {
        result = static_cast<char*>(mempcpy(result, source.offered, thread.bytes));
      }
    }
  });
}
