// The number type and its vectors. The compiler is given `real`, as float or double.
#pragma once

#include <omp.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

// Small loops must unroll and small functions inline, or their vectors leave the registers.
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = std::int64_t;
typedef real Vector __attribute__((vector_size(VECTOR_BYTES)));
typedef real Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

constexpr Index LANES = VECTOR_BYTES / sizeof(real);
// Channel counts are multiples of this.
constexpr Index PANEL = 16;

INLINE Vector load(const real* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void store(real* to, Vector value) { *reinterpret_cast<Unaligned*>(to) = value; }

// Written so that NaN passes, as it does through PyTorch's ReLU.
INLINE Vector where_positive(Vector gate, Vector value) { return gate <= 0 ? Vector{} : value; }

// Aligned working memory, not initialised.
class Scratch {
 public:
  explicit Scratch(Index count) : vectors_(new Vector[count / LANES]) {}
  operator real*() const { return reinterpret_cast<real*>(vectors_.get()); }

 private:
  std::unique_ptr<Vector[]> vectors_;
};
