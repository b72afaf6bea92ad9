// Lets the engine's threads read and write bytes that only Python can reach, such as those of a file object.
#pragma once

#include "bindings.h"
#include "io/source.h"

namespace ferry::python {

/// This type exists so that the stub can name `memoryview`.
class MemoryView : public nb::object {
  NB_OBJECT_DEFAULT(MemoryView, object, "memoryview", PyMemoryView_Check)
};

/// `read(offset, buffer)` fills the buffer or raises.
using ReadCallback = nb::typed<nb::callable, void(std::uint64_t, MemoryView)>;
using WriteCallback = nb::typed<nb::callable, void(MemoryView)>;

/// Returns a reference to `object` that any thread may drop without holding the GIL.
[[nodiscard]] std::shared_ptr<PyObject> keep_alive(nb::handle object);

[[nodiscard]] SourcePtr callback_source(std::string name, std::uint64_t size, nb::handle read);

/// The caller keeps `write` alive.
[[nodiscard]] WriteFunction callback_writer(nb::handle write);

using OptionalProgress = std::optional<nb::typed<nb::callable, nb::object(std::uint64_t, std::uint64_t)>>;

/// Returns a Progress that lets Ctrl-C through, and also calls the caller's own.
[[nodiscard]] Progress interruptible(const OptionalProgress& progress);

}  // namespace ferry::python
