// The state of the launch in progress. One cluster runs at a time, and one of its threads at a time.
#include <setjmp.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

FxfPosition fxf_position;

namespace {

// A logical clock, which ticks at every barrier. An access has the time of the last tick,
// so it came before an event exactly if its time is smaller.
using Time = uint32_t;

// Memory that kernels may touch. Mirrored in memory.py.
struct Region {
  uintptr_t begin;
  uintptr_t end;
  uint8_t* written;  // a flag for each byte, or null if all of them hold values
  int element_bytes;
  int writable;
};

// Mirrored in launch.py.
struct Launch {
  void (*call)(const char* arguments);
  const char* arguments;
  const Region* regions;
  int region_count;
  int blocks;
  int threads;
  int shared_bytes;
  int cluster;
  char message[1024];
};

enum Outcome { FINISHED, FAULT, FAILED_ASSERTION };

enum class Status { RUNNING, EXITED, AT_SHUFFLE, AT_BLOCK_BARRIER, AT_CLUSTER_BARRIER, AT_MBARRIER };

struct Block;

struct Thread {
  Block* block;
  int index;
  Status status;
  int line;  // where it waits
  jmp_buf* resume;

  const void* offered;  // the operands of the shuffle at which it waits
  void* result;
  int bytes;
  int source_lane;

  int copy_groups;  // how many it has committed
  int wgmma_groups;
  Time proxy_fence;  // the time of its last
};

// What last happened to one byte of shared memory.
struct SharedByte {
  Time write;
  Time read;
  Time peer_read;
  int16_t writer;
  int16_t reader;
};

struct Copy {
  int offset;
  int bytes;
  int group;
};

struct Block {
  int index;
  Thread* threads;
  Time barrier;  // the time of the last one, or of the block's start
  int arrived;
  int arrived_in_warp[32];
  Time warp_barriers[32];  // the time of each warp's last sync_warp

  char* shared;
  std::vector<SharedByte> history;
  std::vector<std::vector<Copy>> copies;  // in flight, by thread
  Time peer_read;
  int peer_reader;
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Thread> threads;
  Time start;
  Time barrier;
  int arrived;
};

Launch* launch;
Cluster cluster;
Thread* current;
Time now;
Outcome outcome;
jmp_buf launcher;

void switch_to(Thread& thread) {
  current = &thread;
  fxf_position = {thread.index, thread.block->index, thread.block->shared};
}

// Ends the launch. Its fibers are dropped where they stand, so their frames must own nothing.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...) {
  char* message = launch->message;
  const int used = sprintf(message, "block %d, thread %d: ", current->block->index, current->index);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof launch->message - used, format, arguments);
  va_end(arguments);
  if (outcome == FINISHED) outcome = FAULT;
  _longjmp(launcher, 1);
}

}  // namespace

void fxf_fail_assertion(const char* message) {
  outcome = FAILED_ASSERTION;
  fault("%s", message);
}
