// Stands in for both the CUDA runtime and the driver, with the toolkit's own declarations, and records what it is asked.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace {

std::string calls;
std::map<const void*, std::string> kernel_names;
std::vector<size_t> offsets, sizes;
std::string received;
thread_local int device = 0;
thread_local CUcontext context = nullptr;
thread_local CUcontext pushed_over = nullptr;
int launch_status = 0, cluster_size = 0;

template <class Attribute>
int record(const void* kernel, dim3 grid, dim3 block, size_t shared, void* stream, Attribute* attributes,
           unsigned count, int cluster_id, int early_id, void** arguments) {
  auto text = [](auto v) { return std::to_string(v.x) + "x" + std::to_string(v.y) + "x" + std::to_string(v.z); };
  calls += "launch " + kernel_names.at(kernel) + " grid=" + text(grid) + " block=" + text(block) +
           " shared=" + std::to_string(shared) + " stream=" + std::to_string(reinterpret_cast<size_t>(stream));
  for (unsigned i = 0; i < count; ++i) {
    auto& [id, padding, value] = attributes[i];
    if (id == cluster_id) calls += " cluster=" + text(value.clusterDim);
    if (id == early_id) calls += " early=" + std::to_string(value.programmaticStreamSerializationAllowed);
  }
  calls += "\n";
  received.clear();
  for (size_t i = 0; i < sizes.size(); ++i) received.append(static_cast<char*>(arguments[i]), sizes[i]);
  return launch_status;
}

void allow_shared(bool right_attribute, int bytes) {
  if (right_attribute) calls += "allow " + std::to_string(bytes) + " on " + std::to_string(device) + "\n";
}

}  // namespace

extern "C" {

// For the tests.
void reset() { calls.clear(), offsets.clear(), sizes.clear(), launch_status = 0; }
void fit_clusters_of(int blocks) { cluster_size = blocks; }
void expect_parameter(int offset, int size) { offsets.push_back(offset), sizes.push_back(size); }
void fail_with(int status) { launch_status = status; }
void use_device(int index) { device = index, context = reinterpret_cast<CUcontext>(0x100000000ull + index); }
const char* recorded_calls() { return calls.c_str(); }
void copy_arguments(char* out) { std::memcpy(out, received.data(), received.size()); }

// The runtime.
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) { kernel_names[kernel] = name; }
cudaError_t cudaGetDevice(int* index) { return *index = device, cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute attribute, int value) {
  return allow_shared(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, value), cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* kernel, void** arguments) {
  return cudaError_t(record(kernel, c->gridDim, c->blockDim, c->dynamicSmemBytes, c->stream, c->attrs, c->numAttrs,
                            cudaLaunchAttributeClusterDimension, cudaLaunchAttributeProgrammaticStreamSerialization,
                            arguments));
}

// The driver.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* out, int index) { return *out = index, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* out) { return *out = context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext given) { return context = given, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext given) { return pushed_over = context, context = given, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* out) { return *out = context, context = pushed_over, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice index) {
  return *out = reinterpret_cast<CUcontext>(0x100000000ull + index), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  const bool known = !std::memcmp(image, "\177ELF", 4) || !std::memcmp(image, ".version", 8);
  return known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule, const char* name) {
  *out = reinterpret_cast<CUfunction>(new char);
  kernel_names[*out] = name;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int value) {
  return allow_shared(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, value), CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction, size_t index, size_t* offset, size_t* size) {
  if (index >= sizes.size()) return calls += "an error that memcheck reports\n", CUDA_ERROR_INVALID_VALUE;
  return *offset = offsets[index], *size = sizes[index], CUDA_SUCCESS;
}

CUresult cuOccupancyMaxPotentialClusterSize(int* out, CUfunction, const CUlaunchConfig* c) {
  calls += "fit " + std::to_string(c->sharedMemBytes) + " on " + std::to_string(size_t(context) & 0xff) + "\n";
  return *out = cluster_size, CUresult(launch_status);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction kernel, void**, void** extra) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  std::vector<void*> arguments;
  if (!sizes.empty()) {
    const bool well_formed = extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE &&
                             extra[4] == CU_LAUNCH_PARAM_END;
    if (!well_formed || *static_cast<size_t*>(extra[3]) != offsets.back() + sizes.back()) return CUDA_ERROR_INVALID_VALUE;
    for (size_t offset : offsets) arguments.push_back(static_cast<char*>(extra[1]) + offset);
  }
  return CUresult(record(kernel, dim3(c->gridDimX, c->gridDimY, c->gridDimZ),
                         dim3(c->blockDimX, c->blockDimY, c->blockDimZ), c->sharedMemBytes, c->hStream, c->attrs,
                         c->numAttrs, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                         CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, arguments.data()));
}

}  // extern "C"
