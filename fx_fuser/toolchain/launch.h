// The host's side of a launch, for the kernels that nvcc builds. nvcc has already included the CUDA runtime.
//
// A launch is one buffer: the number of blocks, the stream, then the kernel's arguments at their natural alignment.
// All of this has internal linkage, so that libraries loaded side by side share nothing.
namespace {

struct LaunchHeader {
  unsigned long long blocks;
  cudaStream_t stream;
};

// What all launches of one kernel have in common.
struct LaunchPlan {
  unsigned threads;
  unsigned shared_bytes;
  unsigned cluster;
  bool starts_early;  // may start while the kernel before it drains, and waits for that one itself
  unsigned long long prepared_devices;  // one bit each
};

// A kernel gets 48 KB, static and dynamic together, unless it asks for more on each device.
inline cudaError_t allow_shared_memory(const void* kernel, LaunchPlan& plan) {
  int device = 0;
  if (cudaError_t error = cudaGetDevice(&device)) return error;
  const unsigned long long bit = device < 64 ? 1ull << device : 0;
  if (__atomic_load_n(&plan.prepared_devices, __ATOMIC_ACQUIRE) & bit) return cudaSuccess;
  const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, plan.shared_bytes);
  if (error == cudaSuccess) __atomic_fetch_or(&plan.prepared_devices, bit, __ATOMIC_RELEASE);
  return error;
}

inline cudaError_t enqueue(const void* kernel, LaunchPlan& plan, const char* buffer, void** arguments) {
  LaunchHeader header;
  __builtin_memcpy(&header, buffer, sizeof header);
  if (header.blocks == 0) return cudaSuccess;
  if (header.blocks > 0x7fffffff) return cudaErrorInvalidConfiguration;
  if (plan.shared_bytes > 0) {
    if (cudaError_t error = allow_shared_memory(kernel, plan)) return error;
  }

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(header.blocks));
  config.blockDim = dim3(plan.threads);
  config.dynamicSmemBytes = plan.shared_bytes;
  config.stream = header.stream;
  config.attrs = attributes;
  if (plan.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim.x = plan.cluster;
    attribute.val.clusterDim.y = 1;
    attribute.val.clusterDim.z = 1;
  }
  if (plan.starts_early) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

constexpr size_t aligned(size_t offset, size_t alignment) { return (offset + alignment - 1) / alignment * alignment; }

// Where each parameter lies in the buffer, counted from the end of its header.
template <typename... Parameters>
struct LaunchLayout {
  size_t offsets[sizeof...(Parameters) + 1] = {};
  size_t end = 0;

  constexpr LaunchLayout() {
    int next = 0;
    ((offsets[next++] = aligned(end, alignof(Parameters)), end = offsets[next - 1] + sizeof(Parameters)), ...);
  }
};

template <size_t BufferBytes, typename... Parameters>
int launch_kernel(void (*kernel)(Parameters...), LaunchPlan& plan, const char* buffer) {
  constexpr LaunchLayout<Parameters...> layout;
  // Python's `struct` leaves out the padding at the end.
  static_assert(sizeof(LaunchHeader) + aligned(layout.end, 8) == aligned(BufferBytes, 8), "the signature does not match the parameters");
  void* arguments[sizeof...(Parameters) + 1] = {};
  char* const first = const_cast<char*>(buffer) + sizeof(LaunchHeader);
  for (size_t i = 0; i != sizeof...(Parameters); ++i) arguments[i] = first + layout.offsets[i];
  const cudaError_t error = enqueue(reinterpret_cast<const void*>(kernel), plan, buffer, arguments);
  if (error != cudaSuccess) cudaGetLastError();  // or torch would report it again, against its next kernel
  return error;
}

}  // namespace

#define FXF_LAUNCHER(kernel, buffer_bytes, ...)                                               \
  extern "C" __attribute__((visibility("default"))) int launch_##kernel(const char* buffer) { \
    static LaunchPlan plan = {__VA_ARGS__};                                                   \
    return launch_kernel<buffer_bytes>(fxf::kernel, plan, buffer);                            \
  }
