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

/// Lists changes to a checkpoint. `set` applies first, and `untie` before anything moves or is cast. The
/// rest apply in the order of the fields. Every selector and path refers to the checkpoint as it was before
/// any of those.
struct Edits {
  std::vector<std::string> keep{};  ///< If there are any, only what these selectors select remains.
  std::vector<std::string> drop{};  ///< What these select is removed. A list item becomes None.
  /// Each pair moves what its selector selects to its device. These rules win over `map`.
  std::vector<std::pair<std::string, Device>> place{};
  DeviceMap map{};  ///< This moves storages according to the device that they are on.
  /// Floating-point tensors are cast to this dtype: float64, float32, float16 or bfloat16. Step counters, an
  /// optimizer's scalars and settings, and a scheduler's learning rates keep theirs.
  std::optional<DType> cast{};
  bool compact = false;  ///< If true, storages are cut down to what their views use.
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
  /// that is missing is added. `<metadata>/KEY` names an entry of the safetensors metadata.
  std::vector<std::pair<std::string, std::string>> set{};
  /// If true, strings such as "cuda:3", and types such as `torch.cuda.FloatTensor`, follow the move.
  bool map_strings = false;
  /// Each pair casts the floats that its selector selects. These rules win over `cast`, and a later rule over
  /// an earlier one.
  std::vector<std::pair<std::string, DType>> cast_rules{};
  bool untie = false;  ///< If true, tensors that share memory each get their own.
};

/// Says what a set of edits changed.
struct EditReport {
  /// Counts the tensors that moved from one device to another.
  struct Move {
    Device from;
    Device to;
    std::size_t tensors = 0;
    std::uint64_t nbytes = 0;  ///< This is the size of their storages, each counted once.
  };
  /// Describes a stored `torch.device` value that the map changed.
  struct DeviceValue {
    std::string path;
    Device from;
    Device to;
  };
  /// Describes a plain value that changed. The two sides are brief descriptions, such as `0.001` or `"cpu"`.
  struct Value {
    std::string path;
    std::string before;  ///< This is empty if the key was added.
    std::string after;   ///< This is empty if an entry of the metadata was removed.
  };
  /// Counts the tensors that were cast to one dtype.
  struct Cast {
    DType dtype = DType::float32;
    std::size_t tensors = 0;
  };

  std::vector<std::string> removed;  ///< These are the topmost paths that `keep` and `drop` removed.
  std::size_t removed_tensors = 0;   ///< This counts the tensors that `keep`, `drop` and `root` left out.
  std::uint64_t removed_nbytes = 0;  ///< This is the size of the storages that nothing uses any more.
  std::vector<Move> moves;           ///< There is one for each pair of devices.
  std::vector<DeviceValue> device_values;  ///< These stored `torch.device` values followed the map.
  std::size_t cast_tensors = 0;            ///< This counts the tensors that `cast` changed.
  std::size_t renamed_keys = 0;            ///< This counts the keys that `rename` and `strip_prefix` changed.
  std::size_t compacted_storages = 0;      ///< This counts the storages that `compact` cut down.
  std::uint64_t compacted_nbytes = 0;      ///< `compact` saved this many bytes.
  std::vector<std::string> warnings;       ///< Each is a sentence, such as on a FROM that matched nothing.
  std::vector<Value> values{};             ///< `set` changed these.
  std::vector<Value> device_strings{};     ///< `map_strings` changed these.
  std::vector<Cast> casts{};               ///< These divide `cast_tensors` by the new dtype.
  std::size_t untied_tensors = 0;          ///< This counts the tensors that `untie` gave new memory.
  std::optional<std::string> root{};       ///< This path became the root.
  bool state_dict = false;                 ///< If true, the state dict was taken.
};

/// Returns the lines in which `ferry edit` says what changed. They do not include the warnings.
[[nodiscard]] std::string to_text(const EditReport& report);

/// Returns the object that `ferry edit --json` prints under `edits`.
[[nodiscard]] std::string to_json(const EditReport& report);

}  // namespace ferry
