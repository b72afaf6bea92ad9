#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/dtype.h"

namespace ferry {

/// Later releases may add kinds, and roles.
enum class TensorKind : std::uint8_t { dense, sparse, quantized, nested, meta, wrapper, storage };

/// What a tensor is to the model. A file does not record this, so there it is inferred from the layout.
enum class Role : std::uint8_t {
  parameter,
  buffer,
  unregistered,  ///< Anything else: a plain attribute of a module, or a loose value in a file.
  optimizer_state,
  bookkeeping,  ///< May live on the host whatever the model does: step counters, RNG state, batch sizes.
  gradient,     ///< The `grad` of a live parameter.
};

[[nodiscard]] std::string_view to_string(TensorKind kind);
[[nodiscard]] std::string_view to_string(Role role);

/// One tensor at one path. A tensor that several keys hold has a row for each.
struct TensorRow {
  std::string path;
  TensorKind kind = TensorKind::dense;
  Role role = Role::unregistered;
  DType dtype = DType::float32;
  std::vector<std::int64_t> shape;  ///< -1 marks a ragged dimension of a nested tensor.
  Device device;
  std::uint64_t nbytes = 0;              ///< Of its own values, however large its storage is.
  std::optional<std::uint32_t> storage;  ///< Equal for rows that share memory. None for meta and wrappers.
  std::uint64_t storage_nbytes = 0;      ///< Of that storage; of all of them for a tensor made of parts.
  std::optional<Device> belongs_on;      ///< Set for a stray: where the weights that it belongs with are.
  bool saved = true;                     ///< False for a live tensor that no `state_dict()` includes.
};

/// Every tensor of a checkpoint or a live object, depth first.
struct Inventory {
  std::string format;  ///< As `ferry ls --json` prints it. Empty for live objects.
  std::vector<TensorRow> tensors;
};

/// An aligned table with a line of totals, as `ferry ls` prints it.
[[nodiscard]] std::string to_text(const Inventory& inventory, bool colour = false);

/// The JSON document that `ferry ls --json` prints.
[[nodiscard]] std::string to_json(const Inventory& inventory);

}  // namespace ferry
