// A file in the address space, for callers that ask for that and accept what follows if the file shrinks.
#pragma once

#include <cstddef>
#include <span>

#include "io/source.h"

namespace ferry::detail {

class MappedFile {
 public:
  /// `source` has a descriptor. The pages are writable: with `shared`, writes reach the file.
  MappedFile(const Source& source, bool shared);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

}  // namespace ferry::detail
