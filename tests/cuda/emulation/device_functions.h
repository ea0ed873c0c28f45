// The keywords and built-in functions of device code.
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "core/half.h"
#include "emulation.h"

// AddressSanitizer guards a template's static variables only if the template is static.
#define __global__ static
#define __shared__ static __attribute__((abi_tag("cudashared")))
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__  // Empty, because the C++ library has this word inside its attributes.
#define __launch_bounds__(...)
#define __grid_constant__

namespace emulation {

template <typename T>
uint64_t BitsOf(T value) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

template <typename T>
T Shuffle(Site site, unsigned mask, T value, int source) {
  const uint64_t bits = Exchange(site, mask, BitsOf(value), source);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename T>
T Replace(T* target, T value) {
  const T old = *target;
  *target = value;
  return old;
}

}  // namespace emulation

inline void __syncthreads(emulation::Site site = {}) { MeetBlock(site, false); }
inline int __syncthreads_count(int vote, emulation::Site site = {}) { return MeetBlock(site, vote); }
inline int __syncthreads_or(int vote, emulation::Site site = {}) { return MeetBlock(site, vote) > 0; }
inline void __syncwarp(unsigned mask = emulation::kWholeWarp, emulation::Site site = {}) {
  MeetWarp(site, mask, nullptr, nullptr);
}

inline unsigned __ballot_sync(unsigned mask, int vote, emulation::Site site = {}) {
  return LanesWith(site, mask, vote != 0, true);
}
inline int __any_sync(unsigned mask, int vote, emulation::Site site = {}) {
  return __ballot_sync(mask, vote, site) != 0;
}
inline int __all_sync(unsigned mask, int vote, emulation::Site site = {}) {
  return __ballot_sync(mask, vote, site) == mask;
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, emulation::Site site = {}) {
  return Shuffle(site, mask, value, (emulation::Lane() & -width) + (source & (width - 1)));
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, emulation::Site site = {}) {
  const int lane = emulation::Lane(), source = lane ^ (bits & 31);
  return Shuffle(site, mask, value, source <= (lane | (width - 1)) ? source : lane);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32, emulation::Site site = {}) {
  const int lane = emulation::Lane(), source = lane - int(distance & 31);
  return Shuffle(site, mask, value, source >= (lane & -width) ? source : lane);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32, emulation::Site site = {}) {
  const int lane = emulation::Lane(), source = lane + int(distance & 31);
  return Shuffle(site, mask, value, source <= (lane | (width - 1)) ? source : lane);
}

// Blocks run one after another, so a missing fence does not show.
inline void __threadfence() {}

// Fibers are never interrupted.
template <typename T>
T atomicAdd(T* target, std::common_type_t<T> value) {
  return emulation::Replace<T>(target, *target + value);
}
template <typename T>
T atomicOr(T* target, std::common_type_t<T> value) {
  return emulation::Replace<T>(target, *target | value);
}
template <typename T>
T atomicMax(T* target, std::common_type_t<T> value) {
  return emulation::Replace(target, *target < value ? value : *target);
}
template <typename T>
T atomicMin(T* target, std::common_type_t<T> value) {
  return emulation::Replace(target, *target < value ? *target : value);
}

template <typename T>
T __ldg(const T* source) {
  return *source;
}

inline float __uint_as_float(unsigned bits) { return paddle_infer::BitCast<float>(bits); }
inline unsigned __float_as_uint(float value) { return paddle_infer::BitCast<unsigned>(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto pick = [&](int i) { return unsigned(bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// Macros, because the C library declares these names for itself. A GPU's are less exact.
#define __expf expf
#define __sincosf sincosf
#define rsqrtf(value) (1 / sqrtf(value))
