// What lets one kernel body compile as CUDA, as HIP and as Metal.
//
// Metal wants an address space on every pointer and reference, which these aliases supply. Shared code must
// also do without lambdas, `double` and the standard library.
#pragma once

#ifdef __METAL_VERSION__

#include <metal_stdlib>

#define JK_INLINE inline __attribute__((always_inline))
#define JK_CONSTANT constant constexpr

namespace jk {

template <typename Value>
using Global = device Value*;
template <typename Value>
using Uniform = constant Value&;  // part of a kernel's arguments
template <typename Value>
using Local = thread Value&;

JK_INLINE uint32_t high_product(uint32_t a, uint32_t b) { return metal::mulhi(a, b); }

}  // namespace jk

#else

#include <cuda_runtime.h>
#include <stdint.h>

#define JK_INLINE __device__ __forceinline__
#define JK_CONSTANT constexpr

namespace jk {

template <typename Value>
using Global = Value*;
template <typename Value>
using Uniform = const Value&;
template <typename Value>
using Local = Value&;

JK_INLINE uint32_t high_product(uint32_t a, uint32_t b) { return __umulhi(a, b); }

}  // namespace jk

#endif
