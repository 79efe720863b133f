// What an emulated kernel asks of the runtime. It includes nothing, so that kernels build quickly.
#pragma GCC visibility push(default)
extern "C" {

struct FxfPosition {
  int thread;
  int block;
  char* shared;
};

extern FxfPosition fxf_position;  // of the thread that is running

// Each of these checks an access and records it; the caller then makes it.
void fxf_read_global(const void* p, int bytes);
void fxf_write_global(const void* p, int bytes);
void fxf_atomic(const void* p, int bytes);
void fxf_read_shared(const void* p, int bytes, int alignment);
void fxf_write_shared(const void* p, int bytes, int alignment);
const void* fxf_read_peer(const void* p, int bytes, int alignment, int rank);
void fxf_start_copy(const void* shared, int bytes);

void fxf_commit_copies();
void fxf_wait_for_copies(int pending_groups);

// Threads that meet must come from the same `line` of the source.
void fxf_sync_warp(int line);
void fxf_sync_block(int line);
void fxf_sync_cluster(int line);
// `result` gets what `lane` offers, or with FXF_ALL_LANES, what each of the 32 does.
constexpr int FXF_ALL_LANES = -1;
void fxf_shuffle(const void* mine, void* result, int bytes, int lane, int line);

[[noreturn]] void fxf_fail_assertion(const char* message);
}
#pragma GCC visibility pop
