// Bytes that only Python can reach: a file object, or a storage on a device.
#pragma once

#include "bindings.h"
#include "io/source.h"

namespace ferry::python {

/// `read(offset, buffer)` fills a writable memoryview or raises. It is called from the I/O threads.
[[nodiscard]] SourcePtr callback_source(std::string name, std::uint64_t size, nb::object read);

}  // namespace ferry::python
