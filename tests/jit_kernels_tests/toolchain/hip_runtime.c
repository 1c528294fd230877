// Stands in for libamdhip64: remembers the last launch.
#include <string.h>

typedef struct { unsigned x, y, z; } dim3;
struct { dim3 grid, block; long shared, stream, first; int second, device, registered; } seen;
static int device;

void** __hipRegisterFatBinary(void* code) { return code; }
void __hipUnregisterFatBinary(void** code) {}
void __hipRegisterFunction(void** code, ...) { ++seen.registered; }
void __hipRegisterVar(void** code, ...) {}
int __hipPopCallConfiguration(void) { return 0; }
int hipGetDevice(int* current) { *current = device; return 0; }
int hipSetDevice(int next) { device = next; return 0; }
int hipFuncSetAttribute(void* function, int attribute, int value) { return 0; }
int hipGetLastError(void) { return 0; }
const char* hipGetErrorString(int error) { return "too much shared memory"; }

int hipLaunchKernel(void* function, dim3 grid, dim3 block, void** arguments, long shared, void* stream) {
  seen.grid = grid, seen.block = block, seen.shared = shared, seen.stream = (long)stream, seen.device = device;
  memcpy(&seen.first, arguments[0], 8);
  memcpy(&seen.second, arguments[1], 4);
  return shared > 65536;
}
