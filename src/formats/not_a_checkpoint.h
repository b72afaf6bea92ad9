// Reports input that is not a checkpoint, and recognises the usual mistakes in downloading, copying and
// unpacking one.
#pragma once

#include <filesystem>
#include <string_view>

#include "io/source.h"

namespace ferry::detail {

/// Throws an error that says what `source` seems to be. `head` is its first bytes.
[[noreturn]] void fail_unrecognised(const Source& source, std::string_view head);

[[noreturn]] void fail_folder(const std::filesystem::path& folder);

}  // namespace ferry::detail
