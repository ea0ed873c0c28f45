// Chooses an instruction set at run time.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace paddle_infer {

namespace generic {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512bw {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512bf16 {
extern const Kernels kKernels;
}
namespace amx {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

namespace {

#if defined(__x86_64__)
// Linux lets a process use the matrix unit only once it has asked, as signal stacks must then hold its registers.
bool MayUseAmx() {
  constexpr unsigned kBFloat16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || ~edx & kBFloat16AndTiles) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Kernels*> SupportedKernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) {
    supported.push_back(&avx512::kKernels);
    if (__builtin_cpu_supports("avx512bf16")) {
      // It rounds activations, so it leads only where it was measured to be faster.
      supported.insert(__builtin_cpu_is("amd") ? supported.begin() : supported.end(), &avx512bf16::kKernels);
      if (MayUseAmx()) supported.insert(supported.begin(), &amx::kKernels);
    }
  }
  if (has_avx512) supported.push_back(&avx512bw::kKernels);
  if (has_avx2) supported.push_back(&avx2::kKernels);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(&neon::kKernels);
#endif
  supported.push_back(&generic::kKernels);
  return supported;
}

const Kernels& ChooseKernels() {
  const std::vector<const Kernels*> supported = SupportedKernels();
  const char* setting = std::getenv("PADDLE_INFER_ISA");
  const std::string wanted = setting ? setting : "";
  if (wanted.empty()) return *supported.front();
  for (const Kernels* kernels : supported) {
    if (wanted == kernels->name) return *kernels;
  }
  throw std::invalid_argument(
      "PADDLE_INFER_ISA is '" + wanted +
      "', which this processor cannot run. Unset it, or use one of: " + SupportedInstructionSets() + ".");
}

}  // namespace

const Kernels& ActiveKernels() {
  static const Kernels& kernels = ChooseKernels();
  return kernels;
}

const char* SupportedInstructionSets() {
  static const std::string names = [] {
    std::string joined;
    for (const Kernels* kernels : SupportedKernels()) {
      joined += (joined.empty() ? "" : " ") + std::string(kernels->name);
    }
    return joined;
  }();
  return names.c_str();
}

bool BypassesCachesQuickly() {
#if defined(__x86_64__)
  static const bool is_intel = (__builtin_cpu_init(), __builtin_cpu_is("intel"));
  return !is_intel;
#else
  return true;
#endif
}

bool WidensFloat16Slowly() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_is("znver1");
#else
  return false;
#endif
}

}  // namespace paddle_infer
