// Lists the files of a tar archive in the ustar, GNU or pax dialect. It reads only their headers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "io/source.h"

namespace ferry::detail {

struct TarEntry {
  std::string name;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  bool is_plain =
      true;  ///< This is false for a link or a sparse file, whose bytes are not those at `offset`.
};

[[nodiscard]] bool looks_like_tar(std::string_view head);

/// Returns the entries in order, without those of folders.
[[nodiscard]] std::vector<TarEntry> list_tar(const Source& source);

}  // namespace ferry::detail
