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
  /// If this is not empty, only what these selectors select is compared. Each has to match in at least one of
  /// the two checkpoints.
  std::vector<std::string> selectors{};
  double atol = 0;      ///< This is the absolute tolerance.
  double rtol = 0;      ///< This is the relative tolerance.
  Progress progress{};  ///< This is called as tensor data is compared.
  /// If this is set, only the value at this path of the first checkpoint is compared, as if Edits::root had
  /// made it the whole checkpoint. The selectors and the paths of the result start there.
  std::optional<std::string> root_a{};
  /// This does for the second checkpoint what `root_a` does for the first.
  std::optional<std::string> root_b{};
};

/// Says how the elements of two tensors of one shape differ.
struct ValueDifference {
  std::uint64_t elements = 0;  ///< Each tensor has this many elements.
  /// This many elements are beyond the tolerance. A NaN differs from everything but a NaN.
  std::uint64_t differing = 0;
  std::uint64_t nans_a = 0;  ///< This counts the NaNs in the first tensor.
  std::uint64_t nans_b = 0;  ///< This counts the NaNs in the second tensor.
  bool by_bits = false;      ///< If true, only bits were compared, so `max_abs` and `max_rel` mean nothing.
  double max_abs = 0;        ///< This is the largest |a - b|.
  double max_rel = 0;        ///< This is the largest |a - b| / |b|.
};

/// Says what changed at a path between the first checkpoint, `a`, and the second, `b`. Later releases may add
/// kinds.
enum class ChangeKind : std::uint8_t {
  added,    ///< Only `b` has the path.
  removed,  ///< Only `a` has the path.
  type,     ///< The values have different Python types.
  dtype,    ///< The tensors have different dtypes.
  shape,    ///< The tensors have different shapes.
  value,    ///< A plain value, such as a number or a string, differs.
  values,   ///< Elements of a tensor differ.
  device,   ///< The devices differ. This is shown, but does not count as a difference.
  nans,     ///< Both tensors have NaNs in the same places. This is no difference either.
  code,     ///< A line of a program's code or graph differs, or another record of its archive.
};

/// Returns the enumerator's name, such as "added".
[[nodiscard]] std::string_view to_string(ChangeKind kind);

/// Describes one change at one path.
struct Change {
  std::string path;                     ///< This is the path of the value.
  ChangeKind kind = ChangeKind::value;  ///< This says what changed there.
  /// This briefly describes the value in the first checkpoint. It is empty if there is nothing to show.
  std::string a{};
  std::string b{};  ///< This briefly describes the value in the second checkpoint.
  /// This says how the elements differ. It is set for ChangeKind::values and ChangeKind::nans.
  std::optional<ValueDifference> numbers{};

  /// Returns true if this change makes the checkpoints unequal.
  [[nodiscard]] bool is_difference() const { return kind != ChangeKind::device && kind != ChangeKind::nans; }
};

/// Holds the result of comparing two checkpoints path by path. `ferry diff` prints it.
struct Diff {
  std::vector<Change> changes;       ///< These are the changes, including those that count as no difference.
  std::size_t compared_tensors = 0;  ///< This many pairs of tensors were compared.
  /// This is the largest difference between two elements, even one within the tolerance.
  double max_abs = 0;
  /// Each names a part of either input that was not compared, and says why.
  std::vector<std::string> unexamined{};

  /// Returns true if the checkpoints are equal, apart from their devices and within the tolerances.
  [[nodiscard]] bool equal() const;
};

/// Returns what `ferry diff` prints. `colour` adds the escape codes for a terminal.
[[nodiscard]] std::string to_text(const Diff& diff, bool colour = false);

/// Returns the document that `ferry diff --json` prints.
[[nodiscard]] std::string to_json(const Diff& diff);

/// Returns what `ferry diff --summary` prints, which has one line for each kind of change.
[[nodiscard]] std::string to_summary_text(const Diff& diff, bool colour = false);

/// Returns the document of to_json() without its list of changes.
[[nodiscard]] std::string to_summary_json(const Diff& diff);

}  // namespace ferry
