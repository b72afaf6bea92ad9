#include "io/damage.h"

#include "base/fail.h"

namespace ferry::detail {

std::optional<std::string> checksum_mismatch(const Blob& blob, std::uint32_t actual) {
  if (!blob.crc || *blob.crc == actual) return std::nullopt;
  return text("its checksum is {:08x}, not the recorded {:08x}", actual, *blob.crc);
}

void require_within(const Source& source, std::uint64_t offset, std::uint64_t size) {
  if (lies_within(source, offset, size)) return;
  fail_truncated(source.name(), text("it ends after {}, but should have {} at offset {}",
                                     counted(source.size(), "byte"), counted(size, "byte"), offset));
}

}  // namespace ferry::detail
