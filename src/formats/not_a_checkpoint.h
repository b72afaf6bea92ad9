// Explains input that is no checkpoint: the accidents of downloading, copying and unpacking.
#pragma once

#include <filesystem>
#include <string_view>

#include "io/source.h"

namespace ferry::detail {

/// `head` is the start of `source`.
[[noreturn]] void fail_unrecognised(const Source& source, std::string_view head);

[[noreturn]] void fail_folder(const std::filesystem::path& folder);

}  // namespace ferry::detail
