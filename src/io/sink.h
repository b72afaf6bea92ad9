// A sink receives the bytes of an output file, in blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "os/os.h"

namespace ferry::detail {

/// Blocks start at multiples of this, in the file and in memory, as direct I/O needs.
inline constexpr std::size_t kSinkAlignment = os::kBlockAlignment;

class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  /// If commit() was not called, this discards what was written, where that is possible.
  virtual ~Sink() = default;

  /// A sequential sink gets its blocks one at a time and in order, though not all from one thread.
  [[nodiscard]] virtual bool sequential() const = 0;

  /// Announces the output's size. It is called once, before the first write.
  virtual void reserve(std::uint64_t /*size*/) {}

  /// Only the last block may have an unaligned size, and its buffer is readable up to the next alignment.
  virtual void write(std::uint64_t offset, std::span<const std::byte> block) = 0;

  /// Makes a range of the output share the disk blocks of a range of `from`, and returns false if it cannot.
  /// The offsets and the size are aligned. This precedes every write, and reserve() need not be called after
  /// it.
  [[nodiscard]] virtual bool clone(const os::File& /*from*/, std::uint64_t /*from_offset*/,
                                   std::uint64_t /*offset*/, std::uint64_t /*size*/) {
    return false;
  }

  /// Makes the whole output visible at once.
  virtual void commit() = 0;
};

/// Returns a sink that writes to `file`.
[[nodiscard]] std::unique_ptr<Sink> file_sink(std::unique_ptr<os::OutputFile> file);

/// Returns a sink that replaces `path` atomically at commit(), following a symlink and keeping an existing
/// file's permissions. A pipe or device is written to directly.
[[nodiscard]] std::unique_ptr<Sink> create_file(const std::filesystem::path& path, bool durable);

/// Throws what create_file() and a write of `size` bytes would throw before any data is written, but creates
/// nothing. A dry run calls it. `others` is the size of further files that need room beside this one.
void check_writable(const std::filesystem::path& path, std::uint64_t size, std::uint64_t others = 0);

}  // namespace ferry::detail
