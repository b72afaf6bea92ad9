#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/dtype.h"

namespace ferry {

/// Changes to a checkpoint. They apply in the order of the fields, and every selector and path names
/// the input's paths.
struct Edits {
  std::vector<std::string> keep{};  ///< If any, only what these selectors select remains.
  std::vector<std::string> drop{};  ///< What these select is removed. An item of a list leaves None.
  std::vector<std::pair<std::string, Device>> place{};  ///< Selector to device. Wins over `map`.
  DeviceMap map{};
  /// The new dtype of floats: float64, float32, float16 or bfloat16. Step counters, an optimizer's scalars
  /// and settings, and a scheduler's learning rates keep theirs.
  std::optional<DType> cast{};
  bool compact = false;  ///< Cuts storages down to what their views use.
  std::vector<std::pair<std::string, std::string>>
      rename{};                               ///< Selector to the new name of its last segment.
  std::optional<std::string> strip_prefix{};  ///< Cut from the keys of tensors, such as "module.".
  std::optional<std::string> root{};          ///< The path that becomes the whole checkpoint.
};

/// What a set of edits changed.
struct EditReport {
  struct Move {
    Device from;
    Device to;
    std::size_t tensors = 0;
    std::uint64_t nbytes = 0;  ///< Of their storages, each counted once.
  };
  struct DeviceValue {
    std::string path;
    Device from;
    Device to;
  };

  std::vector<std::string> removed;  ///< The topmost paths that `keep` and `drop` removed.
  std::size_t removed_tensors = 0;   ///< Tensors that `keep`, `drop` and `root` left out.
  std::uint64_t removed_nbytes = 0;  ///< Bytes of the storages that nothing uses any more.
  std::vector<Move> moves;
  std::vector<DeviceValue> device_values;  ///< Stored `torch.device` values that followed the map.
  std::size_t cast_tensors = 0;
  std::size_t renamed_keys = 0;
  std::size_t compacted_storages = 0;
  std::uint64_t compacted_nbytes = 0;  ///< Bytes that `compact` saved.
  std::vector<std::string> warnings;   ///< Whole sentences, such as for a FROM that matched nothing.
};

}  // namespace ferry
