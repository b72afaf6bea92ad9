// Lays out a zip file as PyTorch needs it: records are uncompressed, and their data is aligned so that it can
// be memory-mapped.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/layout.h"

namespace ferry::detail {

class ZipWriter {
 public:
  /// Adds a record. Its blob has the same index in the layout as the record has in the file.
  void add(std::string name, Blob blob);

  /// Adds the central directory, and returns the finished layout.
  [[nodiscard]] Layout finish() &&;

 private:
  struct Record {
    std::string name;
    std::uint64_t header_offset;
    std::uint64_t size;
  };

  void add_central_header(const Record& record, std::size_t blob);
  void flush();

  Layout layout_;
  std::vector<Record> records_;
  std::string bytes_;  ///< Header bytes that have not been added to the layout yet.
};

}  // namespace ferry::detail
