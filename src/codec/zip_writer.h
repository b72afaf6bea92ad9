// Lays out a zip file as PyTorch needs it: records are uncompressed, and their data is aligned so that it can
// be memory-mapped. Each record's data starts exactly where PyTorch's own writer would put it, because
// torch.load can calculate the offsets and not read them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "io/layout.h"

namespace ferry::detail {

class ZipWriter {
 public:
  /// A record's padding has a 16-bit length, which also covers its other extra fields.
  static constexpr std::uint16_t kMaxAlignment = 65000;

  /// Without `checksums`, each checksum field is zero.
  explicit ZipWriter(std::uint16_t alignment = 64, bool checksums = true)
      : alignment_(alignment), checksums_(checksums) {}

  /// Makes room for that many records, which saves copying those of a large file as they are added.
  void reserve(std::size_t records);

  /// Adds a record. Its blob has the same index in the layout as the record has in the file.
  /// With `block_offset`, a multiple of the alignment, its data starts that far into a 4 KiB block, and no
  /// longer where PyTorch would put it.
  void add(std::string name, Blob blob, std::optional<std::uint64_t> block_offset = {});

  /// Adds the central directory, and returns the finished layout.
  [[nodiscard]] Layout finish() &&;

 private:
  struct Record {
    std::string name;
    std::uint64_t header_offset;
    std::uint64_t size;
  };

  void add_central_header(const Record& record, std::size_t blob);
  void add_checksum_of(std::size_t blob);
  void flush();

  std::uint16_t alignment_;
  bool checksums_;
  Layout layout_;
  std::vector<Record> records_;
  std::string bytes_;  ///< Header bytes that have not been added to the layout yet.
};

}  // namespace ferry::detail
