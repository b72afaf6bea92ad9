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

/// Lists the changes for Checkpoint::edit() to make. `set` applies first, and `untie` before anything moves
/// or is cast. The rest apply in the order of the fields. Selectors and paths name values as they were before
/// any was removed or renamed.
struct Edits {
  std::vector<std::string> keep{};  ///< If this is not empty, only what these selectors select remains.
  /// What these selectors select is removed. An item of a list becomes None, so that the others keep their
  /// positions.
  std::vector<std::string> drop{};
  /// Each pair holds a selector and the device for what it selects. These rules take precedence over `map`.
  std::vector<std::pair<std::string, Device>> place{};
  DeviceMap map{};  ///< This moves storages according to the device that they are on.
  /// Floating-point tensors are cast to this dtype: float64, float32, float16 or bfloat16. Step counters, an
  /// optimizer's scalars and settings, and a scheduler's learning rates are not cast.
  std::optional<DType> cast{};
  bool compact = false;  ///< If true, each storage is cut down to the part that its tensors use.
  /// Each pair holds a selector and the new name for its last segment. Each `*` of that segment needs a `*`
  /// in the new name, which stands for the text that it matched.
  std::vector<std::pair<std::string, std::string>> rename{};
  /// This prefix, such as "module.", is cut from the keys of tensors.
  std::optional<std::string> strip_prefix{};
  std::optional<std::string> root{};  ///< The value at this path becomes the whole checkpoint.
  /// If true, the program or whole pickled module is replaced by its `state_dict()`, which needs none of its
  /// classes. `strip_prefix` then applies to the keys of the result.
  bool state_dict = false;
  /// Each pair holds a path, which may have wildcards, and the JSON of the plain value to put there. A key
  /// that is missing is added. The path `<metadata>/KEY` names an entry of the safetensors metadata.
  std::vector<std::pair<std::string, std::string>> set{};
  /// If true, strings such as "cuda:3" and types such as `torch.cuda.FloatTensor` change along with the
  /// devices that they name.
  bool map_strings = false;
  /// Each pair holds a selector and the dtype for the floating-point tensors that it selects. These rules
  /// take precedence over `cast`, and a later rule over an earlier one.
  std::vector<std::pair<std::string, DType>> cast_rules{};
  bool untie = false;  ///< If true, tensors that share a storage each get their own.
};

/// Says what a set of edits changed.
struct EditReport {
  /// Counts the tensors that moved from one device to another.
  struct Move {
    Device from;               ///< The tensors were on this device.
    Device to;                 ///< They are now on this device.
    std::size_t tensors = 0;   ///< This is the number of tensors.
    std::uint64_t nbytes = 0;  ///< This is the size of their storages, each counted once.
  };
  /// Describes a stored `torch.device` value that the map changed.
  struct DeviceValue {
    std::string path;  ///< This is the value's path.
    Device from;       ///< The value named this device.
    Device to;         ///< It now names this device.
  };
  /// Describes a plain value that changed. The old and the new value are given as brief text, such as
  /// `0.001`.
  struct Value {
    std::string path;    ///< This is the value's path.
    std::string before;  ///< This is the old value. It is empty if the key was added.
    std::string after;   ///< This is the new value. It is empty if a metadata entry was removed.
  };
  /// Counts the tensors that were cast to one dtype.
  struct Cast {
    DType dtype = DType::float32;  ///< This is the new dtype.
    std::size_t tensors = 0;       ///< This is the number of tensors.
  };

  std::vector<std::string> removed;  ///< These are the topmost paths that `keep` and `drop` removed.
  std::size_t removed_tensors = 0;   ///< This counts the tensors that `keep`, `drop` and `root` left out.
  std::uint64_t removed_nbytes = 0;  ///< This is the size of the storages that nothing uses any more.
  std::vector<Move> moves;           ///< There is one entry for each pair of old and new device.
  std::vector<DeviceValue> device_values;  ///< These stored `torch.device` values followed the map.
  std::size_t cast_tensors = 0;            ///< This counts the tensors that `cast` changed.
  std::size_t renamed_keys = 0;            ///< This counts the keys that `rename` and `strip_prefix` changed.
  std::size_t compacted_storages = 0;      ///< This counts the storages that `compact` cut down.
  std::uint64_t compacted_nbytes = 0;      ///< `compact` saved this many bytes.
  /// Each is a sentence, such as one on a mapped device that nothing is on.
  std::vector<std::string> warnings;
  std::vector<Value> values{};          ///< These are the values that `set` changed.
  std::vector<Value> device_strings{};  ///< These are the strings that `map_strings` changed.
  std::vector<Cast> casts{};            ///< These divide `cast_tensors` by the new dtype.
  std::size_t untied_tensors = 0;       ///< This counts the tensors that `untie` gave new memory.
  std::optional<std::string> root{};    ///< This path became the root.
  bool state_dict = false;              ///< If true, a module was replaced by its state dict.
};

/// Returns the lines in which `ferry edit` says what changed. They do not include the warnings.
[[nodiscard]] std::string to_text(const EditReport& report);

/// Returns the object that `ferry edit --json` prints under `edits`.
[[nodiscard]] std::string to_json(const EditReport& report);

}  // namespace ferry
