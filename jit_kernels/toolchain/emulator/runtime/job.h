// What Python hands the runtime, and gets back. `abi.py` mirrors these.
#pragma once

#include "../include/jk_emulator/link.h"

namespace jk::emulator {

// Memory that the kernel may touch.
struct Region {
  const char* name;
  char* begin;
  size_t size, item_size;
  bool writable;
};

struct Report {
  char message[512];  // empty if all went well
  Site sites[2];      // where it happened, and the other place that the message speaks of
};

struct Job {
  Link* link;
  void (*run_thread)(int kernel, const char* packed);
  int kernel;
  const char* packed;
  size_t packed_size;
  Index3 grid, block;
  unsigned shared_bytes;
  int warp_size;
  bool reverse;
  Report* report;
  // For checking mode alone:
  const Region* regions;
  int region_count;
  const char* watched;  // if set, a byte that differed between the orders: the report gets its last write
  unsigned seconds;
};

}  // namespace jk::emulator
