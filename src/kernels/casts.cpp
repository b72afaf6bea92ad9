#include "kernels/casts.h"

#include "kernels/cast_formats.h"

namespace ferry::detail {

CastKernel portable_cast(DType from, DType to) { return casts::choose<casts::ScalarLoop>(from, to); }

CastKernel fastest_cast(DType from, DType to) {
#if defined(__x86_64__) || defined(__aarch64__)
  if (const CastKernel kernel = casts::tuned_cast(from, to)) return kernel;
#endif
  return portable_cast(from, to);
}

}  // namespace ferry::detail
