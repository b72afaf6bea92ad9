#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

namespace ferry {

/// Supplies the bytes of a checkpoint that is neither a local file nor in memory, such as one in an archive
/// or an object store. Each read is assumed to be costly, so saving and verifying ask for megabytes at a
/// time.
class Reader {
 public:
  /// The checkpoint shares ownership of its reader, and lets go of it when the input is closed.
  virtual ~Reader() = default;

  /// Returns the size of the checkpoint in bytes. It is asked once.
  [[nodiscard]] virtual std::uint64_t size() const = 0;

  /// Fills all of `out` with the bytes from `offset` on, which lie within size(). It may be called on any
  /// thread. An exception stops the operation and reaches its caller unchanged.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) = 0;

  /// Returns true if read() may run on several threads at once. By default the calls take turns.
  [[nodiscard]] virtual bool is_thread_safe() const { return false; }
};

/// Receives the bytes of an output in order, one call at a time, on any thread. The bytes are valid only
/// during the call. An exception stops the operation and reaches its caller unchanged.
using WriteFunction = std::function<void(std::span<const std::byte> bytes)>;

}  // namespace ferry
