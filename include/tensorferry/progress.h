#pragma once

#include <cstdint>
#include <functional>

namespace ferry {

/// Reports the progress of a long operation. It is called now and then, always on the thread that started the
/// operation, with the bytes done so far and the total. To cancel, throw an exception: the work stops,
/// nothing is written, and the exception reaches the caller.
using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

}  // namespace ferry
