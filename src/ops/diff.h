// Compares two checkpoints of any formats, path by path.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/compare_values.h"

namespace ferry::detail {

struct Change {
  enum class What : std::uint8_t { added, removed, type, dtype, shape, value, values, device, nans };

  std::string path;
  What what;
  std::string a{};  ///< Short descriptions, already escaped. Empty on a side that has nothing.
  std::string b{};
  std::optional<ValueDifference> numbers{};  ///< For `values` and `nans`.

  /// A device, or NaNs in the same places, are worth showing but change no value.
  [[nodiscard]] bool counts() const { return what != What::device && what != What::nans; }
};

[[nodiscard]] std::string_view to_string(Change::What what);

struct Diff {
  std::vector<Change> changes;
  std::size_t compared_tensors = 0;
  double largest_absolute = 0;  ///< Also of the differences that are within the tolerance.
};

/// Each selector has to match in one of the two. The checksums of all that is compared are verified.
[[nodiscard]] Diff diff_documents(const Document& a, const Document& b,
                                  std::span<const std::string> selectors, Tolerance tolerance,
                                  const Progress& progress = {});

}  // namespace ferry::detail
