// Measures this machine's memory bandwidth and arithmetic peaks. Usage: machine THREADS. Prints JSON.
// It is built with -march=native where it runs, so the preprocessor picks the widest instructions.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "Only x86-64 and AArch64 are supported."
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
constexpr int kLanes = kVectorBytes / 4;

// Enough independent sums to cover latency times ports (6 x 2 on Zen 5), few enough to stay in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kChains = 24;
#else
constexpr int kChains = 12;
#endif

// Makes the compiler hold `value` in a register and forget what it knows about it.
template <typename Vector>
inline void Opaque(Vector& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

#if defined(__x86_64__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
// With no dot product, a kernel adds up several vectors of paired products in 16 bits and widens them once.
// The narrower the weights, the longer a run can be. These are the runs of a group in the project's kernels.
using Int8Runs = std::integer_sequence<int, 3, 3, 2>;
using Int4Runs = std::integer_sequence<int, 8>;
constexpr int kIntegerChains = 4;  // A sum waits only for an addition, and the run needs registers of its own.
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));

#if defined(__AVX512BW__)
inline Shorts Pairs(Ints a, Ints b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
inline Ints Widen(Shorts pairs) { return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }
#elif defined(__AVX2__)
inline Shorts Pairs(Ints a, Ints b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
inline Ints Widen(Shorts pairs) { return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }
#else
inline Shorts Pairs(Ints a, Ints b) { return (Shorts)_mm_maddubs_epi16((__m128i)a, (__m128i)b); }
inline Ints Widen(Shorts pairs) { return (Ints)_mm_madd_epi16((__m128i)pairs, _mm_set1_epi16(1)); }
#endif

// Adds `4 * kRun` byte products to each lane.
template <int kRun>
inline Ints DotBytes(Ints sum, Ints& a, Ints b) {
  Shorts pairs = Pairs(a, b);
#pragma GCC unroll 8
  for (int step = 1; step < kRun; ++step) {
    Opaque(a);
    pairs += Pairs(a, b);
    Opaque(pairs);
  }
  return sum + Widen(pairs);
}
#else
using Int8Runs = std::integer_sequence<int, 1>;
using Int4Runs = Int8Runs;
constexpr int kIntegerChains = kChains;

template <int>
inline Ints DotBytes(Ints sum, Ints& a, Ints b) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
  const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
  return (Ints)vpadalq_s16((int32x4_t)sum, vmlal_high_s8(low, (int8x16_t)a, (int8x16_t)b));
#endif
}
#endif

// The shortest of several runs of `work(thread)` on all threads at once: noise only ever adds time.
template <typename Work>
double BestSeconds(int threads, Work work) {
  double best = 1e30;
  for (int run = 0; run < 8; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int thread = 0; thread < threads; ++thread) pool.emplace_back(work, thread);
    for (std::thread& thread : pool) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// Operations a second, where each `step` does a multiply and an add for `products_per_lane` pairs a lane.
template <typename Vector, int kSums = kChains, typename Step>
double PeakOperations(int threads, int products_per_lane, Step step) {
  const long rounds = 400'000'000 / kSums / products_per_lane;
  const double seconds = BestSeconds(threads, [step, rounds](int) {
    Vector sums[kSums] = {}, a = {}, b = {};
    Opaque(b);
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
      for (int chain = 0; chain < kSums; ++chain) {
        Opaque(a);  // or one product would serve every chain
        sums[chain] = step(sums[chain], a, b);
      }
    }
#pragma GCC unroll 24
    for (int chain = 0; chain < kSums; ++chain) {
      Vector sum = sums[chain];
      Opaque(sum);
    }
  });
  return 2.0 * products_per_lane * kLanes * kSums * rounds * threads / seconds;
}

template <int... kRuns>
double PeakBytes(int threads, std::integer_sequence<int, kRuns...>) {
  const auto step = [](Ints sum, Ints& a, Ints b) {
    ((sum = DotBytes<kRuns>(sum, a, b), Opaque(sum), Opaque(a)), ...);
    return sum;
  };
  return PeakOperations<Ints, kIntegerChains>(threads, 4 * (kRuns + ...), step);
}

// Each thread reads its share as `kStreams` runs at once, since some prefetchers need several to keep busy.
template <int kStreams>
double ReadBytesPerSecond(int threads, const Ints* buffer, size_t vectors) {
  const size_t run = vectors / threads / kStreams - 4160 / kVectorBytes;  // not a multiple of a cache way
  const double seconds = BestSeconds(threads, [=](int thread) {
    const Ints* share = buffer + thread * kStreams * run;
    Ints sum = {};
    for (size_t index = 0; index < run; ++index) {
      for (int stream = 0; stream < kStreams; ++stream) sum ^= share[stream * run + index];
    }
    Opaque(sum);
  });
  return static_cast<double>(run) * kStreams * threads * kVectorBytes / seconds;
}

double Bandwidth(int threads) {
  constexpr size_t kBytes = size_t{2} << 30, kHugePage = 2 << 20;  // far larger than any last-level cache
  Ints* buffer = static_cast<Ints*>(std::aligned_alloc(kHugePage, kBytes));
  if (buffer == nullptr) {
    std::perror("allocating the bandwidth buffer");
    std::exit(1);
  }
  madvise(buffer, kBytes, MADV_HUGEPAGE);
  std::memset(buffer, 1, kBytes);
  const size_t vectors = kBytes / kVectorBytes;
  const double best =
      std::max({ReadBytesPerSecond<1>(threads, buffer, vectors), ReadBytesPerSecond<2>(threads, buffer, vectors),
                ReadBytesPerSecond<4>(threads, buffer, vectors)});
  std::free(buffer);
  return best;
}

double PeakBfloat16([[maybe_unused]] int threads) {
#if defined(__AVX512BF16__)
  return PeakOperations<Floats>(threads, 2, [](Floats sum, Floats a, Floats b) {
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
  });
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return PeakOperations<Floats>(threads, 2, [](Floats sum, Floats a, Floats b) {
    return (Floats)vbfdotq_f32((float32x4_t)sum, (bfloat16x8_t)a, (bfloat16x8_t)b);
  });
#else
  return 0;
#endif
}

// Of Intel's matrix unit, or 0 if there is none that this process may use.
template <bool kBytes>
double PeakMatrixUnit([[maybe_unused]] int threads) {
#if defined(__AMX_BF16__) && defined(__AMX_INT8__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18, kRounds = 500'000;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return 0;
  const double seconds = BestSeconds(threads, [](int) {
    alignas(64) uint8_t shapes[64] = {1};
    for (int i = 0; i < 8; ++i) shapes[16 + 2 * i] = 64, shapes[48 + i] = 16;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
    for (int round = 0; round < kRounds; ++round) {
      asm volatile(
          ".irp sums, 0, 1, 2, 3\n"
          ".if %c0\n tdpbssd %%tmm7, %%tmm6, %%tmm\\sums\n .else\n tdpbf16ps %%tmm7, %%tmm6, %%tmm\\sums\n .endif\n"
          ".endr" ::"i"(kBytes));
    }
    _tile_release();
  });
  return 2.0 * 16 * 16 * (kBytes ? 64 : 32) * 4 * kRounds * threads / seconds;
#else
  return 0;
#endif
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("usage: machine THREADS\n", stderr);
    return 2;
  }
  const auto multiply_add = [](Floats sum, Floats a, Floats b) { return sum + a * b; };
  const double matrix_bytes = PeakMatrixUnit<true>(threads);
  std::printf("{\"bandwidth\": %.4g, \"float32\": %.4g, \"bfloat16\": %.4g, \"int8\": %.4g, \"int4\": %.4g}\n",
              Bandwidth(threads), PeakOperations<Floats>(threads, 1, multiply_add),
              std::max(PeakBfloat16(threads), PeakMatrixUnit<false>(threads)),
              std::max(PeakBytes(threads, Int8Runs{}), matrix_bytes),
              std::max(PeakBytes(threads, Int4Runs{}), matrix_bytes));
}
