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

/// Says how a tensor is stored. `storage` is a bare storage, outside any tensor. Later releases may add
/// kinds.
enum class TensorKind : std::uint8_t { dense, sparse, quantized, nested, meta, wrapper, storage };

/// Says what a tensor is to its model. A file does not record this, so there it is inferred from the layout.
/// Later releases may add roles.
enum class Role : std::uint8_t {
  parameter,
  buffer,
  unregistered,  ///< No other role fits: it is a plain attribute of a module, or a loose value in a file.
  optimizer_state,
  bookkeeping,  ///< It may stay on the host, as step counters, RNG state and batch sizes do.
  gradient,     ///< It is the `grad` of a live parameter.
};

/// Returns the enumerator's name, such as "dense".
[[nodiscard]] std::string_view to_string(TensorKind kind);
/// Returns the enumerator's name, such as "parameter".
[[nodiscard]] std::string_view to_string(Role role);

/// Sums up the values of a tensor. Those of a sparse tensor are the ones that it stores. Each part of a
/// complex number counts on its own.
struct Statistics {
  /// These three cover the finite values. They are not set if there is none, or if the dtype holds no plain
  /// real numbers, as a complex or a quantized one does not.
  std::optional<double> min{};
  std::optional<double> max{};
  std::optional<double> mean{};
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
};

/// Describes a value that holds much data outside tensors, such as a numpy array, a string or a long list.
struct OtherData {
  std::string path;
  std::uint64_t nbytes = 0;  ///< This leaves out what the other items of the same list count.
};

/// Describes one tensor at one path. A tensor that several keys hold has a row for each.
struct TensorRow {
  std::string path;
  TensorKind kind = TensorKind::dense;
  Role role = Role::unregistered;
  DType dtype = DType::float32;
  std::vector<std::int64_t> shape;  ///< -1 marks a ragged dimension of a nested tensor.
  Device device;
  std::uint64_t nbytes = 0;  ///< This is the size of its own values, however large its storage is.
  /// This is equal for rows that share memory. It is nullopt for meta and wrapper tensors.
  std::optional<std::uint32_t> storage;
  /// This is the size of that storage or, for a tensor that is made of parts, of all their storages.
  std::uint64_t storage_nbytes = 0;
  /// This is set only for a stray, to the device of the weights that it belongs with.
  std::optional<Device> belongs_on;
  bool saved = true;  ///< This is false for a live tensor that no `state_dict()` includes.
  /// Checkpoint::statistics() sets this for each tensor that has values of its own.
  std::optional<Statistics> statistics{};
};

/// Lists every tensor of a checkpoint or a live object, depth first.
struct Inventory {
  std::string format;  ///< This is the format as `ferry ls --json` prints it. It is empty for live objects.
  std::vector<TensorRow> tensors;
  std::vector<OtherData> other_data{};  ///< These are the large values of a file that are not tensors.
};

/// Chooses how an inventory is laid out, as the options of `ferry ls` do.
struct ListOptions {
  bool fold = false;     ///< If true, tensors that differ only in the numbers of their layers share a line.
  bool by_size = false;  ///< If true, the largest comes first.
  std::optional<std::size_t> depth{};  ///< If this is set, the lines are subtrees down to this level.
  bool by_dtype = false;  ///< If true, the lines are the totals of each dtype, whatever the options above.
  std::size_t width = 0;  ///< The text fits this many columns. 0 sets no limit.
  bool colour = false;
};

/// Returns an aligned table with a line of totals, as `ferry ls` prints it.
[[nodiscard]] std::string to_text(const Inventory& inventory, bool colour = false);
/// Does the same in another layout.
[[nodiscard]] std::string to_text(const Inventory& inventory, const ListOptions& options);

/// Returns the JSON document that `ferry ls --json` prints.
[[nodiscard]] std::string to_json(const Inventory& inventory);
/// Does the same in another layout.
[[nodiscard]] std::string to_json(const Inventory& inventory, const ListOptions& options);

}  // namespace ferry
