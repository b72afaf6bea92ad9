// Lists the files of a tar archive in the ustar, GNU or pax dialect. It reads only their headers, and can
// make those again for a file of another size.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "io/source.h"

namespace ferry::detail {

struct TarEntry {
  std::string name;
  std::uint64_t start = 0;  ///< Its headers lie between this and `offset`.
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  bool is_plain =
      true;  ///< This is false for a link or a sparse file, whose bytes are not those at `offset`.
};

[[nodiscard]] bool looks_like_tar(std::string_view head);

/// Returns the entries in order, without those of folders.
[[nodiscard]] std::vector<TarEntry> list_tar(const Source& source);

/// Returns the headers that `entry` of `source` needs once it has another size.
[[nodiscard]] std::string resized_tar_header(const Source& source, const TarEntry& entry, std::uint64_t size);

/// Returns the number of zeros that follow a file of that size.
[[nodiscard]] std::uint64_t tar_padding(std::uint64_t size);

}  // namespace ferry::detail
