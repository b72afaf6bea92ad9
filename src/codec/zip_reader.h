// Reads a zip file's directory. Record data is read later, through blobs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "io/blob.h"

namespace ferry::detail {

struct ZipEntry {
  std::string_view name;  ///< Backslashes have been replaced by forward slashes.
  std::uint64_t header_offset = 0;
  std::uint64_t stored_size = 0;
  std::uint64_t size = 0;
  std::uint32_t crc = 0;
  std::uint16_t method = 0;
  std::uint16_t flags = 0;
  std::uint32_t known_distance = 0;  ///< See Blob.
};

class ZipReader {
 public:
  explicit ZipReader(SourcePtr source);
  ZipReader(const ZipReader&) = delete;
  ZipReader& operator=(const ZipReader&) = delete;

  /// Returns the entries in directory order, without those of folders.
  [[nodiscard]] const std::vector<ZipEntry>& entries() const { return entries_; }

  /// Returns false if the writer left the checksum of any record at zero, as PyTorch can be told to.
  [[nodiscard]] bool has_checksums() const { return has_checksums_; }

  /// Returns the offset at which the archive ends. If the file holds several archives in a row, only the
  /// first is read.
  [[nodiscard]] std::uint64_t end() const { return end_; }

  [[nodiscard]] Blob blob(const ZipEntry& entry) const;

  /// Reads a whole record and verifies its checksum. Throws if it is larger than `limit`.
  [[nodiscard]] std::string read(const ZipEntry& entry, std::uint64_t limit) const;

  /// Checks an entry's name against its record's local header, because no checksum covers the directory.
  void confirm_name(const ZipEntry& entry) const;

 private:
  struct Directory {
    std::uint64_t count = 0;
    std::uint64_t size = 0;
    std::uint64_t offset = 0;
    /// The number of bytes before the archive, which its offsets do not count.
    std::uint64_t leading_bytes = 0;
  };

  /// Finds the directory of the last archive in the first `length` bytes of the file.
  Directory find_directory(std::uint64_t length);
  ZipEntry take_entry(std::size_t& position);
  void check_sizes() const;
  [[noreturn]] void damaged(std::string_view detail) const;

  SourcePtr source_;
  std::string directory_;  ///< The central directory, into which the entries' names point.
  std::vector<ZipEntry> entries_;
  bool has_checksums_ = true;
  std::uint64_t end_ = 0;
};

}  // namespace ferry::detail
