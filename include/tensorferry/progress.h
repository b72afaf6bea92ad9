#pragma once

#include <cstdint>
#include <functional>

namespace ferry {

/// Called now and then during long work, always on the thread that started it, with bytes done and in all.
/// To cancel, throw: the work stops, nothing is written, and the exception reaches the caller.
using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

}  // namespace ferry
