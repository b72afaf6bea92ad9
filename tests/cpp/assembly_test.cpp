// Arrays put together from random tilings, against the array that was cut.
#include "io/sources/assembly.h"

#include <algorithm>

#include "io_support.h"

namespace ferry::detail::io_test {
namespace {

class RandomTiling {
 public:
  explicit RandomTiling(std::uint64_t seed) : random_(seed) {
    item = std::size_t{1} << below(4);
    shape.resize(static_cast<std::size_t>(1 + below(4)));
    std::size_t size = item;
    for (std::int64_t& extent : shape) size *= static_cast<std::size_t>(extent = 1 + below(6));
    bytes = noise(size, seed);
    boxes.push_back({std::vector<std::int64_t>(shape.size()), shape});
    for (std::int64_t cuts = below(9); cuts > 0; --cuts) cut();
    std::shuffle(boxes.begin(), boxes.end(), random_);
    for (ArrayBox& box : boxes) box.values = box.whole = blob_of(bytes_in(box));
  }

  std::int64_t below(std::int64_t end) {
    return static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(end));
  }

  std::size_t item = 1;
  std::vector<std::int64_t> shape;
  std::string bytes;
  std::vector<ArrayBox> boxes;

 private:
  void cut() {
    ArrayBox& first = boxes[static_cast<std::size_t>(below(std::ssize(boxes)))];
    const auto d = static_cast<std::size_t>(below(std::ssize(shape)));
    if (first.sizes[d] == 1) return;
    ArrayBox second = first;
    first.sizes[d] = 1 + below(first.sizes[d] - 1);
    second.offsets[d] += first.sizes[d];
    second.sizes[d] -= first.sizes[d];
    boxes.push_back(std::move(second));
  }

  [[nodiscard]] std::string bytes_in(const ArrayBox& box) const {
    std::string found;
    for (std::size_t at = 0; at < bytes.size(); at += item) {
      bool inside = true;
      auto rest = static_cast<std::int64_t>(at / item);
      for (std::size_t d = shape.size(); d-- > 0; rest /= shape[d]) {
        const std::int64_t within = rest % shape[d] - box.offsets[d];
        inside = inside && within >= 0 && within < box.sizes[d];
      }
      if (inside) found += bytes.substr(at, item);
    }
    return found;
  }

  std::mt19937_64 random_;
};

TEST(Assembly, AnyRangeOfAnyTilingIsTheArray) {
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    RandomTiling tiling(seed);
    ASSERT_TRUE(tiles(tiling.shape, tiling.boxes)) << seed;
    const SourcePtr source = assembly_source("job", tiling.shape, tiling.item, tiling.boxes);
    ASSERT_EQ(read_string(*source, 0, source->size()), tiling.bytes) << seed;
    for (int round = 0; round < 20; ++round) {
      const std::int64_t begin = tiling.below(std::ssize(tiling.bytes) + 1);
      const auto size = static_cast<std::size_t>(tiling.below(std::ssize(tiling.bytes) - begin + 1));
      const auto offset = static_cast<std::size_t>(begin);
      ASSERT_EQ(read_string(*source, offset, size), tiling.bytes.substr(offset, size)) << seed;
    }
  }
}

TEST(Assembly, AMovedOrMissingBoxIsNoTiling) {
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    RandomTiling tiling(seed);
    ++tiling.boxes.back().offsets[static_cast<std::size_t>(tiling.below(std::ssize(tiling.shape)))];
    ASSERT_FALSE(tiles(tiling.shape, tiling.boxes)) << seed;
    tiling.boxes.pop_back();
    ASSERT_FALSE(tiles(tiling.shape, tiling.boxes)) << seed;
  }
}

}  // namespace
}  // namespace ferry::detail::io_test
