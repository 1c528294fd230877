// The GPU's half of `entry.h`: the launch, on CUDA and, once hipified, on HIP.

namespace jk::entry {

// What Python sends. The arguments follow it, packed with no padding.
#pragma pack(push, 1)
struct Launch {
  void* stream;
  int device, kernel;
  unsigned grid[3], block[3], shared_bytes;
};
#pragma pack(pop)

inline cudaError_t launch(const Kernel& kernel, const Launch& launch, char* packed) {
  void* arguments[256];  // the limit that Python states
  for (int i = 0; i < kernel.count; packed += kernel.parameters[i++].size) arguments[i] = packed;
  if (launch.shared_bytes > 0) {
    // More than 48 KiB must be asked for. If it is refused, the launch fails and says so.
    (void)cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, launch.shared_bytes);
  }
  return cudaLaunchKernel(kernel.function, dim3(launch.grid[0], launch.grid[1], launch.grid[2]),
                          dim3(launch.block[0], launch.block[1], launch.block[2]), arguments, launch.shared_bytes,
                          static_cast<cudaStream_t>(launch.stream));
}

}  // namespace jk::entry

// Returns null, or what went wrong.
JK_EXPORT const char* jk_launch(char* packet) {
  jk::entry::Launch launch;
  memcpy(&launch, packet, sizeof launch);
  int current = launch.device;
  cudaError_t status = cudaGetDevice(&current);
  if (status == cudaSuccess && current != launch.device) status = cudaSetDevice(launch.device);
  if (status == cudaSuccess) status = jk::entry::launch(jk_kernels[launch.kernel], launch, packet + sizeof launch);
  if (current != launch.device) (void)cudaSetDevice(current);
  if (status == cudaSuccess) return nullptr;
  (void)cudaGetLastError();  // or torch would blame its own next launch
  return cudaGetErrorString(status);
}
