#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/progress.h"

namespace ferry {

/// As in `torch.isclose`, a number differs if |a - b| > atol + rtol * |b|.
struct DiffOptions {
  /// If there are any, only what they select is compared. Each has to match in one of the two checkpoints.
  std::vector<std::string> selectors{};
  double atol = 0;
  double rtol = 0;
  Progress progress{};
};

/// Says how the elements of two tensors of one shape differ.
struct ValueDifference {
  std::uint64_t elements = 0;
  std::uint64_t differing = 0;  ///< Those beyond the tolerance. A NaN differs from all but a NaN.
  std::uint64_t nans_a = 0;
  std::uint64_t nans_b = 0;
  bool by_bits = false;  ///< The dtype was compared bit by bit, so the two maxima mean nothing.
  double max_abs = 0;
  double max_rel = 0;  ///< This is relative to b.
};

/// Later releases may add kinds.
enum class ChangeKind : std::uint8_t {
  added,
  removed,
  type,
  dtype,
  shape,
  value,   ///< A plain value differs.
  values,  ///< Elements of a tensor differ.
  device,  ///< This is shown, but is no difference.
  nans,    ///< Both tensors have NaNs in the same places. This is shown, but is no difference.
};

[[nodiscard]] std::string_view to_string(ChangeKind kind);

struct Change {
  std::string path;
  ChangeKind kind = ChangeKind::value;
  std::string a{};  ///< A short description of the first side, which is empty if that has nothing.
  std::string b{};
  std::optional<ValueDifference> numbers{};  ///< This is set for `values` and `nans`.

  [[nodiscard]] bool is_difference() const { return kind != ChangeKind::device && kind != ChangeKind::nans; }
};

/// The result of comparing two checkpoints path by path. `ferry diff` prints it.
struct Diff {
  std::vector<Change> changes;
  std::size_t compared_tensors = 0;
  double max_abs = 0;  ///< The largest difference between two elements, even one within the tolerance.

  /// Returns true if no change is a difference.
  [[nodiscard]] bool equal() const;
};

/// Returns what `ferry diff` prints.
[[nodiscard]] std::string to_text(const Diff& diff, bool colour = false);

/// Returns the document that `ferry diff --json` prints.
[[nodiscard]] std::string to_json(const Diff& diff);

}  // namespace ferry
