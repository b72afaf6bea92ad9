// Writes an output whose size is not known beforehand, from pieces of any size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "io/memory/pages.h"
#include "io/sink.h"

namespace ferry::detail {

/// This gathers the pieces into the aligned blocks that a sink takes.
class StreamWriter {
 public:
  explicit StreamWriter(std::unique_ptr<Sink> sink);

  void write(std::span<const std::byte> bytes);

  /// Adds `size` zeros. Whole blocks of them become a hole in the file if the sink can seek.
  void skip(std::uint64_t size);

  void commit();

 private:
  /// Returns the free start of the block, up to `size` bytes. A full block is first passed on to the sink.
  std::span<std::byte> claim(std::uint64_t size);

  std::unique_ptr<Sink> sink_;
  Pages block_;
  std::uint64_t offset_ = 0;  ///< This is where the block starts in the output.
  std::size_t filled_ = 0;
};

}  // namespace ferry::detail
