// What an emulated kernel asks of the runtime. It includes nothing, so that kernels build quickly.
#pragma GCC visibility push(default)
extern "C" {

struct FxfPosition {
  int thread;
  int block;
  char* shared;
};

extern FxfPosition fxf_position;  // of the thread that is running

// What `tensor_map` in launch.py packs, in place of the driver's. Innermost first, with the strides in bytes.
struct FxfTensorMap {
  unsigned long address;
  long sizes[3];
  long strides[2];
  long unused[10];
};

struct FxfWgmma {
  float* sums;
  int columns;
  unsigned long descriptors[2];
  bool is_mn_major[2];
  float (*widen)(unsigned short);
  bool adds;
};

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

// The lanes of a warp meet, which unlike `fxf_sync_warp` orders no memory.
void fxf_converge(int line);

void fxf_init_barrier(const void* barrier, int arrivals);
void fxf_arrive(const void* barrier, int expected_bytes);
void fxf_wait_for_phase(const void* barrier, unsigned parity, int line);
void fxf_fence_async_proxy();
void fxf_copy_box(void* shared, const FxfTensorMap* map, int element, int line, int matrix, const void* barrier);
void fxf_start_wgmma(const FxfWgmma& product);
void fxf_commit_wgmma();
void fxf_wait_for_wgmma(int pending_groups, int line);

[[noreturn]] void fxf_fail_assertion(const char* message);
}
#pragma GCC visibility pop
