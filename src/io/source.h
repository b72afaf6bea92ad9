// A source is a sequence of bytes that can be read at any offset.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "os/os.h"

namespace ferry::detail {

/// Several threads may read a source at once.
class Source {
 public:
  /// Says what reading costs, so that read_blobs() and write_layout() can split and order their requests.
  enum class Access : std::uint8_t {
    random,      ///< Any range is cheap, as in a local file or memory.
    bulk,        ///< Each request has a high fixed cost, so readers ask for megabytes at a time.
    sequential,  ///< Going backwards starts again from the beginning, so readers ask in order.
  };

  Source(std::string name, std::uint64_t size, Access access = Access::random)
      : name_(std::move(name)), size_(size), access_(access) {}
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  /// Returns the file's name for messages, already escaped.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] Access access() const { return access_; }

  /// Fills all of `out` or throws. A range beyond the end, or a file that has shrunk, is ErrorKind::damaged.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) const = 0;

  /// Returns the bytes if they are already in host memory, and otherwise null.
  [[nodiscard]] virtual const std::byte* memory() const { return nullptr; }

  /// Returns true if read() verifies checksums of its own, and throws BlobError when one is wrong.
  [[nodiscard]] virtual bool verifies() const { return false; }

  /// Returns an open file whose offsets are this source's, or null if there is none.
  [[nodiscard]] virtual std::shared_ptr<const os::File> file() const { return nullptr; }

 private:
  std::string name_;
  std::uint64_t size_;
  Access access_;
};

using SourcePtr = std::shared_ptr<const Source>;

/// Opens a file. It is read and never mapped, so a file that shrinks gives an error and not a signal.
/// A pipe or other stream is first copied to an unnamed temporary file.
[[nodiscard]] SourcePtr open_file(const std::filesystem::path& path);

/// Returns a source that borrows `bytes`, which `owner` keeps alive.
[[nodiscard]] SourcePtr memory_source(std::string name, std::span<const std::byte> bytes,
                                      std::shared_ptr<const void> owner);

/// Returns a source that owns `bytes`.
[[nodiscard]] SourcePtr memory_source(std::string name, std::string bytes);

/// Returns a range of `parent` as a source. The caller has checked that the range lies within it. It has
/// the parent's name unless it is given one.
[[nodiscard]] SourcePtr slice_source(SourcePtr parent, std::uint64_t offset, std::uint64_t size,
                                     std::string name = {});

[[nodiscard]] std::string read_string(const Source& source, std::uint64_t offset, std::size_t size);

}  // namespace ferry::detail
