// Reads a zip file's directory. Record data is read later, through blobs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "io/blob.h"

namespace ferry::detail {

struct ZipEntry {
  std::string_view name;  ///< With forward slashes.
  std::uint64_t header_offset = 0;
  std::uint64_t stored_size = 0;
  std::uint64_t size = 0;
  std::uint32_t crc = 0;
  std::uint16_t method = 0;
  std::uint16_t flags = 0;
};

class ZipReader {
 public:
  explicit ZipReader(SourcePtr source);
  ZipReader(const ZipReader&) = delete;
  ZipReader& operator=(const ZipReader&) = delete;

  /// In directory order, without folders.
  [[nodiscard]] const std::vector<ZipEntry>& entries() const { return entries_; }

  /// False if the writer left every checksum at zero, as PyTorch can be told to.
  [[nodiscard]] bool has_checksums() const { return has_checksums_; }

  /// Where the archive ends. If the file holds several, one after another, this reads the first.
  [[nodiscard]] std::uint64_t end() const { return end_; }

  [[nodiscard]] Blob blob(const ZipEntry& entry) const;

  /// The whole record, verified. Fails if it is larger than `limit`.
  [[nodiscard]] std::string read(const ZipEntry& entry, std::uint64_t limit) const;

  /// No checksum covers the directory. This checks an entry's name against its record's own header.
  void confirm_name(const ZipEntry& entry) const;

 private:
  struct Directory {
    std::uint64_t count = 0;
    std::uint64_t size = 0;
    std::uint64_t offset = 0;
    std::uint64_t leading_bytes = 0;  ///< Before the archive, whose offsets do not count them.
  };

  /// That of the last archive in the first `length` bytes.
  Directory find_directory(std::uint64_t length);
  ZipEntry take_entry(std::size_t& position);
  void check_sizes() const;
  [[noreturn]] void damaged(std::string_view detail) const;

  SourcePtr source_;
  std::string directory_;  ///< The entries' names point into it.
  std::vector<ZipEntry> entries_;
  bool has_checksums_ = false;
  std::uint64_t end_ = 0;
};

}  // namespace ferry::detail
