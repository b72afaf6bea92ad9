// Lets writers of several files in one folder take turns.
#pragma once

#include <filesystem>
#include <functional>

#include "io/descriptor.h"

namespace ferry::detail {

/// Holds the folder's advisory lock until the result dies or the process does. `waiting` is called now and
/// then while another has it, and may throw. Where there is no such lock, the result is empty.
[[nodiscard]] Descriptor lock_folder(const std::filesystem::path& folder,
                                     const std::function<void()>& waiting);

}  // namespace ferry::detail
