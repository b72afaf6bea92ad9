#pragma once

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
};

/// Lists every tensor of a checkpoint or a live object, depth first.
struct Inventory {
  std::string format;  ///< This is the format as `ferry ls --json` prints it. It is empty for live objects.
  std::vector<TensorRow> tensors;
};

/// Returns an aligned table with a line of totals, as `ferry ls` prints it.
[[nodiscard]] std::string to_text(const Inventory& inventory, bool colour = false);

/// Returns the JSON document that `ferry ls --json` prints.
[[nodiscard]] std::string to_json(const Inventory& inventory);

}  // namespace ferry
