#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/progress.h"

namespace ferry {

/// Controls Checkpoint::diff(). As in `torch.isclose`, a number differs if |a - b| > atol + rtol * |b|.
struct DiffOptions {
  /// If there are any, only what they select is compared. Each has to match in one of the two checkpoints.
  std::vector<std::string> selectors{};
  double atol = 0;      ///< This is the absolute tolerance.
  double rtol = 0;      ///< This is the relative tolerance.
  Progress progress{};  ///< This is called as tensor data is compared.
  /// If this is set, only the value at this path of a is compared, as if Edits::root had made it the whole
  /// checkpoint. The selectors and the paths of the result start there.
  std::optional<std::string> root_a{};
  std::optional<std::string> root_b{};  ///< This does the same for b.
};

/// Says how the elements of two tensors of one shape differ.
struct ValueDifference {
  std::uint64_t elements = 0;  ///< Each tensor has this many elements.
  /// This many elements are beyond the tolerance. A NaN differs from everything but a NaN.
  std::uint64_t differing = 0;
  std::uint64_t nans_a = 0;  ///< This counts the NaNs in a.
  std::uint64_t nans_b = 0;  ///< This counts the NaNs in b.
  bool by_bits = false;      ///< If true, only bits were compared, and the two maxima mean nothing.
  double max_abs = 0;        ///< This is the largest |a - b|.
  double max_rel = 0;        ///< This is the largest |a - b| / |b|.
};

/// Says what changed at a path. Later releases may add kinds.
enum class ChangeKind : std::uint8_t {
  added,    ///< Only b has the path.
  removed,  ///< Only a has the path.
  type,     ///< The values have different Python types.
  dtype,    ///< The tensors have different dtypes.
  shape,    ///< The tensors have different shapes.
  value,    ///< A plain value differs.
  values,   ///< Elements of a tensor differ.
  device,   ///< The devices differ. This is shown, but does not count as a difference.
  nans,     ///< Both tensors have NaNs in the same places. This does not count either.
  code,     ///< A line of a program's code or graph differs, or another record of its archive.
};

/// Returns the enumerator's name, such as "added".
[[nodiscard]] std::string_view to_string(ChangeKind kind);

/// Describes one change at one path.
struct Change {
  std::string path;
  ChangeKind kind = ChangeKind::value;
  std::string a{};  ///< This briefly describes the value in a. It is empty if there is nothing to show.
  std::string b{};  ///< This does the same for b.
  std::optional<ValueDifference> numbers{};  ///< This is set for `values` and `nans`.

  /// Returns true if this change makes the checkpoints unequal.
  [[nodiscard]] bool is_difference() const { return kind != ChangeKind::device && kind != ChangeKind::nans; }
};

/// Holds the result of comparing two checkpoints path by path. `ferry diff` prints it.
struct Diff {
  std::vector<Change> changes;
  std::size_t compared_tensors = 0;  ///< This many pairs of tensors were compared.
  /// This is the largest difference between two elements, even one within the tolerance.
  double max_abs = 0;
  /// Each names a part of either input that was not compared, and says why.
  std::vector<std::string> unexamined{};

  /// Returns true if no change is a difference.
  [[nodiscard]] bool equal() const;
};

/// Returns what `ferry diff` prints.
[[nodiscard]] std::string to_text(const Diff& diff, bool colour = false);

/// Returns the document that `ferry diff --json` prints.
[[nodiscard]] std::string to_json(const Diff& diff);

/// Returns what `ferry diff --summary` prints, which has one line for each kind of change.
[[nodiscard]] std::string to_summary_text(const Diff& diff, bool colour = false);

/// Returns the document of to_json() without its list of changes.
[[nodiscard]] std::string to_summary_json(const Diff& diff);

}  // namespace ferry
