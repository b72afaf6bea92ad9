#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "tensorferry/checkpoint.h"

namespace ferry {

/// Describes a dense tensor in the caller's host memory, which is borrowed and not copied.
struct TensorData {
  DType dtype = DType::float32;       ///< This is the type of the tensor's elements.
  std::vector<std::int64_t> shape{};  ///< This is the size of each dimension. It is empty for a scalar.
  /// This is the tensor's whole storage. Tensors that are given the same span and device share one storage in
  /// the file.
  std::span<const std::byte> bytes{};
  /// This is the step along each dimension, in elements. Without strides the tensor is row-major and has to
  /// fill `bytes` exactly.
  std::vector<std::int64_t> strides{};
  std::int64_t offset = 0;  ///< The first element lies this many elements into `bytes`.
  Device device{};          ///< The file records this device for the tensor.
  /// The checkpoint keeps this alive. Without an owner, `bytes` must outlive the checkpoint and its items.
  std::shared_ptr<const void> owner{};
};

/// Makes a new checkpoint, whose root is a dict, from the caller's own values and buffers.
///
///     ferry::CheckpointBuilder builder;
///     builder.add_integer("epoch", 3);
///     builder.add_tensor("state_dict/fc.bias", {.shape = {10}, .bytes = std::as_bytes(std::span(bias))});
///     builder.build().save("model.pt");
///
/// The containers on a path are made as needed: a list where the next segment is an integer, and otherwise a
/// dict. A list is filled in order. For a dict with integer keys, call add_dict() first. A path that is
/// taken, or data that does not fit its description, throws ErrorKind::argument and changes nothing.
class CheckpointBuilder {
 public:
  /// Starts with an empty dict.
  CheckpointBuilder();
  /// Takes over what another builder holds. A builder cannot be copied.
  CheckpointBuilder(CheckpointBuilder&&) noexcept;
  /// Replaces what this builder holds with what another holds.
  CheckpointBuilder& operator=(CheckpointBuilder&&) noexcept;
  /// Discards whatever was added since the last build().
  ~CheckpointBuilder();

  /// Adds a tensor at `path`. Its bytes are not copied.
  void add_tensor(std::string_view path, const TensorData& tensor);
  /// Adds Python's None.
  void add_none(std::string_view path);
  /// Adds a Python bool.
  void add_boolean(std::string_view path, bool value);
  /// Adds a Python int.
  void add_integer(std::string_view path, std::int64_t value);
  /// Adds a Python float.
  void add_real(std::string_view path, double value);
  /// Adds a Python str.
  void add_string(std::string_view path, std::string_view utf8);
  /// Adds an empty list, which later calls may fill.
  void add_list(std::string_view path);
  /// Adds an empty dict, which later calls may fill.
  void add_dict(std::string_view path);

  /// Returns the checkpoint, and leaves the builder empty.
  [[nodiscard]] Checkpoint build();

 private:
  class Tree;
  std::unique_ptr<Tree> tree_;
};

}  // namespace ferry
