// Damage that is confined to one blob, and checks that report it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "io/blob.h"
#include "tensorferry/error.h"

namespace ferry::detail {

/// An ErrorKind::damaged that leaves the rest of the file readable, such as an invalid deflate stream. The
/// transfer engines report it as a BlobDamage. Every other exception stops them.
class BlobError : public Error {
 public:
  BlobError(std::string_view file, std::string_view cause);

  /// As BlobDamage::cause.
  [[nodiscard]] const std::string& cause() const { return *cause_; }

 private:
  std::shared_ptr<const std::string> cause_;  // Shared, so that copying the exception cannot throw.
};

/// The cause of damage if `blob` records a checksum other than `actual`.
[[nodiscard]] std::optional<std::string> checksum_mismatch(const Blob& blob, std::uint32_t actual);

[[nodiscard]] inline bool lies_within(const Source& source, std::uint64_t offset, std::uint64_t size) {
  return offset <= source.size() && size <= source.size() - offset;
}

/// The first step of every Source::read.
void require_within(const Source& source, std::uint64_t offset, std::uint64_t size);

}  // namespace ferry::detail
