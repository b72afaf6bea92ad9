// Lets a URL keep what it fetches of a blob that will be read more than once, so that it is downloaded once.
#pragma once

#include <cstdint>

#include "io/blob.h"
#include "tensorferry/reader.h"

namespace ferry::detail {

/// A reader that can keep some of its bytes.
class KeepingReader : public Reader {
 public:
  /// Asks it to keep whatever it fetches of this range from now on, as far as there is room.
  virtual void keep(std::uint64_t offset, std::uint64_t size) = 0;
};

/// Announces that the blob's bytes will be read several times. It does nothing unless they are at a URL.
void expect_rereading(const Blob& blob);

}  // namespace ferry::detail
