#include "kernels/summary.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "base/dtype_table.h"

namespace ferry::detail {
namespace {

// PyTorch judges the fastest loops. This holds the portable ones to the same results, at every alignment.
TEST(Summary, PortableLoopsAgreeWithTheFastest) {
  std::mt19937 random(1);
  std::vector<std::byte> bytes(40'000);
  for (const unsigned mask : {0xFFU, 0x3FU}) {  // The second leaves no NaN.
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() & mask);
    for (const DTypeFacts& type : all_dtypes()) {
      const auto some = std::span(bytes).subspan(random() % 8, (1 + random() % 2400) * type.size);
      Summary fastest;
      Summary portable;
      summarize(type.dtype, some, fastest);
      summarize_portably(type.dtype, some, portable);
      SCOPED_TRACE(type.name);
      EXPECT_EQ(std::tuple(portable.min, portable.max, portable.finite, portable.nans, portable.infinities),
                std::tuple(fastest.min, fastest.max, fastest.finite, fastest.nans, fastest.infinities));
      EXPECT_EQ(fastest.finite > 0, type.family != Family::quantized && type.family != Family::opaque);
      if (fastest.finite == 0) continue;
      EXPECT_LE(std::abs(portable.sum - fastest.sum), 1e-3L * std::max(-fastest.min, fastest.max));
    }
  }
}

}  // namespace
}  // namespace ferry::detail
