// Recognises PyTorch's device mismatch errors. They have no type of their own, and their wording differs by
// operator, backend and version.
#pragma once

#include <string_view>

namespace ferry::detail {

/// Returns true if `message` says that tensors are on different devices, and not merely of different dtypes.
[[nodiscard]] bool is_device_mismatch(std::string_view message);

}  // namespace ferry::detail
