// Finds cuBLAS when it is first needed. Linking it would tie the ops, the CPU's among them, to one release of it.
#include <dlfcn.h>

#include "cuda/blas.h"
#include "cuda/runtime.h"

namespace paddle_infer::cuda {
namespace {

void* OpenLibrary() {
  // The copy that Paddle has loaded comes first: it suits the driver, and takes no more memory.
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : {"libcublas.so.13", "libcublas.so.12", "libcublas.so.11"}) {
      if (void* library = dlopen(name, RTLD_LAZY | only_if_loaded)) return library;
    }
  }
  throw std::runtime_error(
      "cuBLAS 11, 12 or 13 (libcublas.so) was not found; install it, and add its folder to LD_LIBRARY_PATH");
}

}  // namespace

void* FindBlasFunction(const char* name) {
  static void* const library = OpenLibrary();
  if (void* function = dlsym(library, name)) return function;
  throw std::runtime_error(std::string("this cuBLAS has no ") + name + "; install release 11.2 or later");
}

}  // namespace paddle_infer::cuda
