// Summaries on x86, 32 bytes at a time with AVX2.
#include "kernels/summary_loops.h"

#if defined(__x86_64__)

namespace ferry::detail::summaries {
namespace {

template <typename T>
struct Avx2Loops {
  [[gnu::target("avx2")]] static void run(const std::byte* in, std::size_t count, Summary& summary) {
    add_numbers<T, 32>(in, count, summary);
  }
};

}  // namespace

Loop x86_loop(DType dtype) { return __builtin_cpu_supports("avx2") ? choose<Avx2Loops>(dtype) : nullptr; }

}  // namespace ferry::detail::summaries

#endif
