// Bytes that can be read at any offset.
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

/// Safe to read from several threads at once.
class Source {
 public:
  /// What reading costs, which decides how the transfer engines split and order their requests.
  enum class Access : std::uint8_t {
    random,      ///< Any range is cheap: a local file or memory.
    bulk,        ///< Each request has a high fixed cost: ask for megabytes at a time.
    sequential,  ///< Going backwards starts again from the beginning: ask in order.
  };

  Source(std::string name, std::uint64_t size, Access access = Access::random)
      : name_(std::move(name)), size_(size), access_(access) {}
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  /// The file as messages name it, already escaped.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] Access access() const { return access_; }

  /// Fills all of `out` or throws. A range beyond the end, or a file that has shrunk, is ErrorKind::damaged.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) const = 0;

  /// The bytes themselves, if they are in host memory already.
  [[nodiscard]] virtual const std::byte* memory() const { return nullptr; }

  /// True if reading checks checksums of its own, and throws BlobError where they fail.
  [[nodiscard]] virtual bool verifies() const { return false; }

  /// Returns an open file whose offsets are this source's, or null if there is none.
  [[nodiscard]] virtual const os::File* file() const { return nullptr; }

 private:
  std::string name_;
  std::uint64_t size_;
  Access access_;
};

using SourcePtr = std::shared_ptr<const Source>;

/// Reads with pread, never through a mapping, so a file that shrinks gives an error and not a signal.
/// A pipe or other stream is first copied to an unnamed temporary file.
[[nodiscard]] SourcePtr open_file(const std::filesystem::path& path);

/// Borrows `bytes`, which `owner` keeps alive.
[[nodiscard]] SourcePtr memory_source(std::string name, std::span<const std::byte> bytes,
                                      std::shared_ptr<const void> owner);

/// Owns `bytes`.
[[nodiscard]] SourcePtr memory_source(std::string name, std::string bytes);

/// A range of `parent`, which the caller has checked to lie within it.
[[nodiscard]] SourcePtr slice_source(SourcePtr parent, std::uint64_t offset, std::uint64_t size);

[[nodiscard]] std::string read_string(const Source& source, std::uint64_t offset, std::size_t size);

}  // namespace ferry::detail
