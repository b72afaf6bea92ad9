// Damage that is confined to one blob, and checks that report it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/fail.h"
#include "io/blob.h"

namespace ferry::detail {

/// An ErrorKind::damaged that leaves the rest of the file readable, such as an invalid deflate stream.
/// read_blobs() and write_layout() report it as a BlobDamage. Every other exception stops them.
class BlobError : public DamageError {
 public:
  using DamageError::DamageError;
};

/// Describes the damage if `blob` records a checksum other than `actual`.
[[nodiscard]] std::optional<std::string> checksum_mismatch(const Blob& blob, std::uint32_t actual);

[[nodiscard]] inline bool lies_within(const Source& source, std::uint64_t offset, std::uint64_t size) {
  return offset <= source.size() && size <= source.size() - offset;
}

/// Throws ErrorKind::damaged unless the range lies within `source`. Every Source::read starts with this.
void require_within(const Source& source, std::uint64_t offset, std::uint64_t size);

}  // namespace ferry::detail
