// An open file as a Source.
#pragma once

#include <cstdint>
#include <string>

#include "io/source.h"
#include "os/os.h"

namespace ferry::detail {

/// `file` must be seekable, and `size` is its size at the moment.
[[nodiscard]] SourcePtr file_source(std::string name, os::File file, std::uint64_t size);

}  // namespace ferry::detail
