// State spaces, loads and stores, atomics and asynchronous copies.
//
// A generic, global, local or constant address is the host's. A shared one is an offset of 32 bits.
#pragma once

#include <stdio.h>

#include "../shared_variable.h"
#include "arithmetic.h"

namespace jk::emulator::ptx {

// A function's local memory. nvcc puts all of its arrays into one.
struct LocalFrame {
  char* begin;
  size_t size;
  const LocalFrame* caller;
};

struct AsyncCopy {
  char* target;
  const MemoryInstruction* instruction;
  u32 group;
  char bytes[16];
};

// What a thread has beyond its registers.
struct Thread {
  enum { kMaxCopies = 1024 };
  const LocalFrame* frame = nullptr;
  bool carry = false;
  u32 groups_committed = 0, copies_started = 0, copies_landed = 0;
  AsyncCopy copies[kMaxCopies];  // a ring
};

struct LocalScope : LocalFrame {
  LocalScope(Thread& thread, char* begin, size_t size) : LocalFrame{begin, size, thread.frame}, thread(thread) {
    thread.frame = this;
    if (context.is_observed) __builtin_memset(begin, context.local_fill, size);
  }
  ~LocalScope() { thread.frame = caller; }
  Thread& thread;
};

JK_PTX_INLINE Bits unset_register() { return context.local_fill * 0x0101010101010101; }

// Every static variable of this library lies less than 2 GiB from the context.
JK_PTX_INLINE Bits shared_window() { return Bits(&context) - (Bits(1) << 31); }
JK_PTX_INLINE Bits shared_address(const void* pointer) { return Bits(pointer) - shared_window(); }

inline bool is_near(Bits address, const char* begin, size_t size) {
  return address - Bits(begin) + kGuardBytes < size + 2 * kGuardBytes;
}

inline bool is_shared(Bits address) {
  for (const SharedVariable* variable = context.shared; variable; variable = variable->next) {
    if (is_near(address, variable->begin, variable->size)) return true;
  }
  return is_near(address, context.dynamic_shared + kGuardBytes, kMaxDynamicShared);
}

inline bool is_local(const Thread& thread, Bits address) { return Bits(&thread) - address < kMaxLocalBytes; }

// A `__device__` or `__constant__` variable, or a string. They lie in one array, with gaps that catch overruns.
struct GlobalVariable {
  const char* name;
  char* begin;
  size_t size;
};
constexpr size_t kVariableGap = 4096;
extern const GlobalVariable global_variables[];  // ends with an empty one

[[noreturn]] inline void fail(const Site& site, const char* what) {
  context.fail(what, site);
  __builtin_unreachable();
}

inline bool contains(const char* begin, size_t size, Bits address, size_t length) {
  return length <= size && address - Bits(begin) <= size - length;
}

// The checks that need this library's own tables. The runtime's checker makes the rest.
inline bool is_checked_here(const Thread& thread, Bits address, const MemoryInstruction& instruction) {
  const auto [site, space, kind, size] = instruction;
  if (address % size) fail(site, "makes a misaligned access: the address is no multiple of its size");
  if (space == Space::local || is_local(thread, address)) {
    for (const LocalFrame* frame = thread.frame; frame; frame = frame->caller) {
      if (contains(frame->begin, frame->size, address, size)) return true;
    }
    fail(site, "indexes an array out of bounds");
  }
  const char* verb = kind == AccessKind::read ? "reads" : "writes";
  char what[300];
  if (space == Space::shared && !is_shared(address)) {
    snprintf(what, sizeof what, "%s out of bounds, far from any shared memory", verb);
    fail(site, what);
  }
  for (const GlobalVariable* variable = global_variables; variable->begin; ++variable) {
    const long offset = address - Bits(variable->begin);
    if (contains(variable->begin, variable->size, address, size)) break;
    if (size_t(offset + kVariableGap / 2) >= variable->size + kVariableGap) continue;
    snprintf(what, sizeof what, "%s %u bytes out of bounds, at byte %ld of `%s`, which has %zu", verb, size, offset,
             variable->name, variable->size);
    fail(site, what);
  }
  return false;
}

__attribute__((noinline)) inline void observe(const Thread& thread, Bits address, const MemoryInstruction& instruction,
                                              Bits iteration) {
  if (context.record && instruction.space != Space::constant && !is_local(thread, address))
    context.record(instruction, is_shared(address), address, iteration);
  if (context.is_checked && !is_checked_here(thread, address, instruction))
    context.access(reinterpret_cast<const void*>(address), instruction.size, instruction.kind, instruction.site);
}

// `iteration` tells the turns of all enclosing loops apart, and so which lanes' accesses form one request.
template <Space S>
JK_PTX_INLINE char* access(const Thread& thread, Bits address, const MemoryInstruction& instruction, Bits iteration) {
  if (S == Space::shared) address = shared_window() + u32(address);
  if (context.is_observed) observe(thread, address, instruction, iteration);
  return reinterpret_cast<char*>(address);
}

template <typename T>
JK_PTX_INLINE Bits load(const char* from, int index = 0) {
  Storage<T> value;
  __builtin_memcpy(&value, from + index * sizeof value, sizeof value);
  return value;
}

template <typename T>
JK_PTX_INLINE void store(char* to, int index, Bits bits) {
  const Storage<T> value = bits;
  __builtin_memcpy(to + index * sizeof value, &value, sizeof value);
}

// Threads switch only where they wait, so a load and a store are atomic as they are. These give the value to store.

template <typename T>
Bits atomic_add(const char* address, Bits old, Bits term) {
  if constexpr (is_pair<T>) {
    using Half = typename T::Element;
    return T::of(atomic_add<Half>(address, T::low(old), T::low(term)),
                 atomic_add<Half>(address + 2, T::high(old), T::high(term)));
  } else if constexpr (is_integer<T>) {
    return old + term;
  } else if (context.add_exactly) {
    const auto round = [](double sum) -> double { return T::read(T::write(sum, 0)); };
    return T::write(context.add_exactly(address, T::read(old), T::read(term), round), 0);
  } else if (is_shared(Bits(address))) {
    return add<T, 0>(term, old);
  } else {  // in global memory, fp32 flushes subnormals, and a double's NaN is not made quiet
    if (std::is_same_v<T, f64> && (is_nan(old) || is_nan(term))) return is_nan(term) ? term : old;
    return add<T, std::is_same_v<T, f32> ? ftz : 0>(old, term);
  }
}

JK_PTX_INLINE Bits atomic_inc(u32 old, u32 limit) { return old >= limit ? 0 : old + 1; }
JK_PTX_INLINE Bits atomic_dec(u32 old, u32 limit) { return old == 0 || old > limit ? limit : old - 1; }

// cp.async reads its source at once, and writes its target only when the thread waits for it.
__attribute__((noinline)) inline void start_copy(Thread& thread, char* target, const MemoryInstruction& write,
                                                 Bits source, const MemoryInstruction& read, Bits iteration,
                                                 u32 source_size) {
  if (thread.copies_started - thread.copies_landed == Thread::kMaxCopies)
    fail(write.site, "starts more than 1024 asynchronous copies without waiting for any");
  if (source_size > write.size) fail(write.site, "gives cp.async a source that is larger than its target");
  if (source_size && context.record) context.record(read, false, source, iteration);
  if (source_size && context.is_checked) {
    if (source % write.size) fail(write.site, "makes a misaligned access: the address is no multiple of its size");
    context.access(reinterpret_cast<const void*>(source), source_size, AccessKind::read, read.site);
  }
  AsyncCopy& copy = thread.copies[thread.copies_started++ % Thread::kMaxCopies];
  copy = {target, &write, thread.groups_committed, {}};
  __builtin_memcpy(copy.bytes, reinterpret_cast<const void*>(source), source_size);
}

// Lands all copies but those of the `pending` latest groups, and those not yet committed. With -1, those too.
__attribute__((noinline)) inline void wait_for_copies(Thread& thread, s64 pending) {
  for (; thread.copies_landed != thread.copies_started; ++thread.copies_landed) {
    const AsyncCopy& copy = thread.copies[thread.copies_landed % Thread::kMaxCopies];
    if (copy.group + pending >= thread.groups_committed) return;
    context.access(copy.target, copy.instruction->size, AccessKind::write, copy.instruction->site);
    __builtin_memcpy(copy.target, copy.bytes, copy.instruction->size);
  }
}

}  // namespace jk::emulator::ptx
