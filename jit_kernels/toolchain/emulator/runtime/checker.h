// Judges every memory access of a kernel that was built for checking, before it happens.
#pragma once

#include <dlfcn.h>

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "scheduler.h"

namespace jk::emulator {

class Checker {
 public:
  Checker(const Job& job, Scheduler& scheduler) : job_(job), scheduler_(scheduler) {
    current = this;
    job.link->access = [](const void* address, size_t size, Access kind, const void* code) {
      current->check(static_cast<const char*>(address), size, kind, current->last_site = {nullptr, 0, code});
    };
    dynamic_ = {"dynamic shared memory", job.link->dynamic_shared + kGuardBytes, job.shared_bytes, nullptr};
  }

  // A block finds nothing of use in shared memory: all ones is NaN in every float.
  void before_block() {
    dynamic_.next = job_.link->shared;
    for (SharedVariable* variable = &dynamic_; variable; variable = variable->next)
      memset(variable->begin, 0xff, variable->size);
  }

  static inline Checker* current;
  Site last_site;

 private:
  struct Touch {
    uint64_t barriers = 0, exchanges = 0;
    int thread = 0;
    Access kind = Access::read;
    Site site;
  };
  // Of one byte. Warps take turns, so between barriers the first and last readers stand for all of them.
  struct History {
    Touch write, first_read, last_read;
  };

  static bool holds(const char* begin, size_t length, const char* address, size_t size) {
    return address >= begin && size <= length && size_t(address - begin) <= length - size;
  }
  static const char* verb(Access kind) { return kind == Access::read ? "reads" : "writes"; }

  void check(const char* address, size_t size, Access kind, Site site) {
    if (size == 0 || holds(scheduler_.running().stack - Stacks::kSize, Stacks::kSize, address, size)) return;
    if (kind == Access::atomic && reinterpret_cast<uintptr_t>(address) % size)
      scheduler_.abandon("makes a misaligned atomic access", site);
    if (kind != Access::read && holds(address, size, job_.watched, 1)) job_.report->sites[0] = site;
    for (const Region* region = job_.regions; region < job_.regions + job_.region_count; ++region)
      if (holds(region->begin, region->size, address, size) && (kind == Access::read || region->writable)) return;
    if (holds(job_.packed, job_.packed_size, address, size)) return;

    dynamic_.next = job_.link->shared;
    for (SharedVariable* variable = &dynamic_; variable; variable = variable->next) {
      if (holds(variable->begin, variable->size, address, size)) return check_race(*variable, address, size, kind, site);
      const size_t room = variable == &dynamic_ ? kMaxDynamicShared : variable->size;
      if (holds(variable->begin - kGuardBytes, room + 2 * kGuardBytes, address, 1))
        out_of_bounds({variable->name, variable->begin, variable->size, 1, true}, address, size, kind, site);
    }
    if (in_library(address)) return;  // a constant, a __device__ variable, or threadIdx

    if (reinterpret_cast<uintptr_t>(address) < (1 << 20) || job_.region_count == 0)
      scheduler_.abandon((std::string(verb(kind)) + " out of bounds, through a null or stray pointer").c_str(), site);
    const auto distance = [&](const Region& region) {
      return std::max(region.begin - address, address - (region.begin + region.size));
    };
    const auto nearer = [&](const Region& a, const Region& b) { return distance(a) < distance(b); };
    out_of_bounds(*std::min_element(job_.regions, job_.regions + job_.region_count, nearer), address, size, kind, site);
  }

  [[noreturn]] void out_of_bounds(const Region& region, const char* address, size_t size, Access kind, Site site) {
    char what[300];
    const long offset = address - region.begin, item = region.item_size;
    if (holds(region.begin, region.size, address, size)) {
      snprintf(what, sizeof what, "writes to %s, which is const", region.name);
    } else {
      snprintf(what, sizeof what, "%s %zu bytes out of bounds, at %s %ld of %s, which has %zu", verb(kind), size,
               item == 1 ? "byte" : "element", (offset - (offset < 0) * (item - 1)) / item, region.name,
               region.size / item);
    }
    scheduler_.abandon(what, site);
  }

  // Two plain writes may store the same value, so they are a fault only once the two orders have differed.
  void check_race(const SharedVariable& variable, const char* address, size_t size, Access kind, Site site) {
    std::vector<History>& histories = histories_[&variable];
    histories.resize(variable.size);
    const Touch now{scheduler_.barriers_passed(), scheduler_.exchanges_passed(), scheduler_.running_id(), kind, site};
    for (History* byte = &histories[address - variable.begin]; size > 0; --size, ++byte) {
      for (const Touch* earlier : {&byte->write, &byte->first_read, &byte->last_read}) {
        const bool same_warp = earlier->thread / job_.warp_size == now.thread / job_.warp_size;
        const bool ordered = earlier->barriers != now.barriers || earlier->thread == now.thread ||
                             (same_warp && earlier->exchanges != now.exchanges);
        if (ordered || (earlier->kind == kind && !(kind == Access::write && job_.watched))) continue;
        char what[300];
        snprintf(what, sizeof what,
                 "%s %s, so the result depends on thread order: with no barrier between them, thread %d %s it at",
                 verb(kind), variable.name, earlier->thread, verb(earlier->kind));
        scheduler_.abandon(what, site, earlier->site);
      }
      if (kind == Access::read && byte->first_read.barriers != now.barriers) byte->first_read = now;
      (kind == Access::read ? byte->last_read : byte->write) = now;
    }
  }

  bool in_library(const char* address) {
    const uintptr_t page = reinterpret_cast<uintptr_t>(address) >> 12;
    if (library_pages_.count(page)) return true;
    Dl_info ours, theirs;
    if (!dladdr(job_.link, &ours) || !dladdr(address, &theirs) || ours.dli_fbase != theirs.dli_fbase) return false;
    library_pages_.insert(page);
    return true;
  }

  const Job& job_;
  Scheduler& scheduler_;
  SharedVariable dynamic_;
  std::unordered_map<const SharedVariable*, std::vector<History>> histories_;
  std::unordered_set<uintptr_t> library_pages_;
};

}  // namespace jk::emulator
