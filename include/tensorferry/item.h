#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/dtype.h"
#include "tensorferry/error.h"
#include "tensorferry/inventory.h"

namespace ferry {

namespace detail {
class CheckpointState;
}

/// Says which accessors of an Item apply. Later releases may add kinds.
enum class ItemKind : std::uint8_t {
  none,     ///< It is Python's None.
  boolean,  ///< It is a bool.
  integer,  ///< It is an int.
  real,     ///< It is a float.
  string,   ///< It is a str.
  bytes,    ///< It is a bytes value.
  device,   ///< It is a stored `torch.device`.
  list,     ///< It is a list, a tuple or a set.
  dict,     ///< It is a dict or an OrderedDict.
  tensor,   ///< It is a tensor or a bare storage.
  object,  ///< No other kind fits. Its class is never imported. Its children are its attributes and contents.
};

/// Returns the enumerator's name, such as "tensor".
[[nodiscard]] std::string_view to_string(ItemKind kind);

/// Describes a tensor without its data.
struct TensorInfo {
  TensorKind kind = TensorKind::dense;  ///< This says how the tensor is stored.
  DType dtype = DType::float32;         ///< This is the type of its elements.
  /// This is the size of each dimension, or -1 where the parts of a nested tensor differ.
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};     ///< This is the step along each dimension, in elements.
  std::int64_t offset = 0;                 ///< The first element lies this many elements into the storage.
  Device device{};                         ///< The checkpoint records this device for the tensor.
  std::uint64_t nbytes = 0;                ///< Item::read() gives this many bytes.
  std::optional<std::uint32_t> storage{};  ///< This number is equal for tensors that share memory.
  std::uint64_t storage_nbytes = 0;        ///< Item::read_storage() gives this many bytes.
};

/// An Item is the value at one path of a checkpoint. It is cheap to copy, and keeps the checkpoint's input
/// open.
///
/// An accessor that does not suit kind() throws ErrorKind::mismatch. Once the checkpoint has been edited,
/// every call throws ErrorKind::argument: look the item up again. A moved-from item can only be assigned to.
class Item {
 public:
  /// Returns the kind of the value, which says which accessors apply.
  [[nodiscard]] ItemKind kind() const;

  /// Returns its Python type, such as "int", "tuple" or "argparse.Namespace". For a value that is itself a
  /// class, a function or a dtype, it returns that value's name.
  [[nodiscard]] std::string type_name() const;

  /// Returns its path from the checkpoint's root, as `ferry ls` prints it.
  [[nodiscard]] std::string path() const;

  /// Returns the key, attribute name or position under which its parent holds it, with no quoting.
  [[nodiscard]] std::string key() const;

  /// Returns the key as a number if it is a position or an integer, and otherwise nullopt. It tells the key 3
  /// from the key "3".
  [[nodiscard]] std::optional<std::int64_t> index() const;

  /// Returns the item at `path` below this one. If there is none, it throws ErrorKind::no_match and names the
  /// nearest paths.
  [[nodiscard]] Item operator[](std::string_view path) const;
  /// Returns the item at a position of a list, or under an integer key.
  [[nodiscard]] Item operator[](std::integral auto index) const { return (*this)[std::to_string(index)]; }
  /// Returns true if there is an item at `path` below this one.
  [[nodiscard]] bool contains(std::string_view path) const;

  /// Returns the items that it holds, in the file's order. A state dict's `_metadata` is left out, but can be
  /// looked up by its path.
  [[nodiscard]] std::vector<Item> children() const;

  /// If the checkpoint holds the same container object at an earlier path too, returns that path. A recursive
  /// walk has to stop here, because containers can form a cycle.
  [[nodiscard]] std::optional<std::string> same_as() const;

  /// Returns the value of a bool.
  [[nodiscard]] bool boolean() const;
  /// Returns the value of an int. Throws ErrorKind::unsupported for one beyond 64 bits, which only string()
  /// can give.
  [[nodiscard]] std::int64_t integer() const;
  /// Returns the value of a float, or of an int.
  [[nodiscard]] double real() const;
  /// Returns a string in UTF-8, the content of a bytes value, or an integer in decimal.
  [[nodiscard]] std::string string() const;
  /// Returns a stored `torch.device`.
  [[nodiscard]] Device device() const;
  /// Describes a tensor or a bare storage, and reads none of its data.
  [[nodiscard]] TensorInfo tensor() const;

  /// Reads the values of a dense tensor in row-major order, little-endian, whatever its strides. `out` must
  /// have TensorInfo::nbytes bytes. Checksums are verified, and damage throws ErrorKind::damaged.
  void read(std::span<std::byte> out) const;
  /// Reads the values of a dense tensor into a new buffer, in row-major order, and verifies their checksums.
  [[nodiscard]] std::vector<std::byte> read() const;

  /// Reads the whole storage that a dense tensor views through its strides and offset. Use it to keep views
  /// and tied weights sharing their memory. `out` must have TensorInfo::storage_nbytes bytes.
  void read_storage(std::span<std::byte> out) const;

 private:
  friend class Checkpoint;
  class Access;

  Item(std::shared_ptr<const detail::CheckpointState> state, std::uint64_t revision, std::uint32_t entry);

  std::shared_ptr<const detail::CheckpointState> state_;
  std::uint64_t revision_;
  std::uint32_t entry_;
};

}  // namespace ferry
