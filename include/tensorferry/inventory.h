#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/dtype.h"

namespace ferry {

/// Says how a tensor is stored. Later releases may add kinds.
enum class TensorKind : std::uint8_t {
  dense,      ///< It is an ordinary tensor, which views one storage through its strides.
  sparse,     ///< It has one of the sparse layouts of PyTorch.
  quantized,  ///< It has a quantized dtype, with scales and zero points.
  nested,     ///< It is a nested tensor, whose parts may differ in shape.
  meta,       ///< It has a shape and a dtype, but no data.
  wrapper,    ///< It is a tensor subclass that keeps its data in other tensors, as a DTensor does.
  storage,    ///< It is a bare storage, which was saved outside any tensor.
};

/// Says what part a tensor plays in its model. A file does not record this, so the role of a saved tensor is
/// inferred from its name and place. Later releases may add roles.
enum class Role : std::uint8_t {
  parameter,        ///< It is a weight of a module.
  buffer,           ///< It is a registered buffer of a module, such as a running mean.
  unregistered,     ///< No other role fits: it is a plain attribute of a module, or a loose value in a file.
  optimizer_state,  ///< It is an optimizer's state for a parameter, such as its momentum.
  bookkeeping,      ///< It may stay on the host, as step counters, RNG state and batch sizes do.
  gradient,         ///< It is the `grad` of a live parameter.
};

/// Returns the enumerator's name, such as "dense".
[[nodiscard]] std::string_view to_string(TensorKind kind);
/// Returns the enumerator's name, such as "parameter".
[[nodiscard]] std::string_view to_string(Role role);

/// Summarizes the values of a tensor. For a sparse tensor it covers the values that are stored. Each part of
/// a complex number counts on its own.
struct Statistics {
  /// This is the smallest finite value. It is not set if there is none, or if the dtype is complex, quantized
  /// or otherwise holds no plain real numbers.
  std::optional<double> min{};
  std::optional<double> max{};   ///< This is the largest finite value. It is set whenever `min` is.
  std::optional<double> mean{};  ///< This is the mean of the finite values. It is set whenever `min` is.
  std::uint64_t nans = 0;        ///< This is the number of NaNs.
  std::uint64_t infinities = 0;  ///< This is the number of infinite values.
};

/// Describes a value that holds much data outside tensors, such as a numpy array, a string or a long list.
struct OtherData {
  std::string path;  ///< This is the value's path.
  /// This is its size, without the parts that have an entry of their own in the same list.
  std::uint64_t nbytes = 0;
};

/// Describes one tensor at one path. A tensor that several keys hold has a row for each.
struct TensorRow {
  std::string path;                     ///< This is the tensor's path.
  TensorKind kind = TensorKind::dense;  ///< This says how it is stored.
  Role role = Role::unregistered;       ///< This says what part it plays in its model.
  DType dtype = DType::float32;         ///< This is the type of its elements.
  /// This is the size of each dimension, or -1 where the parts of a nested tensor differ.
  std::vector<std::int64_t> shape;
  Device device;             ///< The tensor is on this device.
  std::uint64_t nbytes = 0;  ///< This is the size of its own values, however large its storage is.
  /// This number identifies its storage, so it is equal for rows that share memory. It is nullopt for meta
  /// and wrapper tensors.
  std::optional<std::uint32_t> storage;
  /// This is the size of its storage or, for a tensor that is made of parts, of all their storages.
  std::uint64_t storage_nbytes = 0;
  /// If the tensor is on another device than the weights that it belongs with, this is their device. Such a
  /// tensor is called a stray.
  std::optional<Device> belongs_on;
  bool saved = true;  ///< This is false for a live tensor that no `state_dict()` includes.
  /// Checkpoint::statistics() sets this for each tensor that has values of its own.
  std::optional<Statistics> statistics{};
};

/// Lists every tensor of a checkpoint or a live object, depth first.
struct Inventory {
  std::string format;  ///< This is the format as `ferry ls --json` prints it. It is empty for live objects.
  std::vector<TensorRow> tensors;       ///< There is one row for each path that holds a tensor.
  std::vector<OtherData> other_data{};  ///< These are the large values of a file that are not tensors.
};

/// Chooses how an inventory is laid out, as the options of `ferry ls` do.
struct ListOptions {
  bool fold = false;     ///< If true, tensors that differ only in the numbers of their layers share a line.
  bool by_size = false;  ///< If true, the lines are sorted by size, largest first.
  std::optional<std::size_t> depth{};  ///< If this is set, each line sums up a subtree, down to this level.
  bool by_dtype = false;  ///< If true, the lines are the totals of each dtype, whatever the options above.
  std::size_t width = 0;  ///< The text fits this many columns. 0 sets no limit.
  bool colour = false;    ///< If true, the text has the escape codes for a terminal's colours.
};

/// Returns an aligned table with a line of totals, as `ferry ls` prints it. `colour` adds the escape codes
/// for a terminal.
[[nodiscard]] std::string to_text(const Inventory& inventory, bool colour = false);
/// Returns the table that `ferry ls` prints, in the layout that `options` choose.
[[nodiscard]] std::string to_text(const Inventory& inventory, const ListOptions& options);

/// Returns the JSON document that `ferry ls --json` prints.
[[nodiscard]] std::string to_json(const Inventory& inventory);
/// Returns the JSON document that `ferry ls --json` prints, in the layout that `options` choose.
[[nodiscard]] std::string to_json(const Inventory& inventory, const ListOptions& options);

}  // namespace ferry
