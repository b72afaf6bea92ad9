#pragma once

#include <cstdint>
#include <functional>

namespace ferry {

/// Long work calls this now and then, always on the thread that started it, with the bytes done so far and
/// the total. To cancel, throw: the work stops, nothing is written, and the exception reaches the caller.
using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

}  // namespace ferry
