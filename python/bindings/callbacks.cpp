#include "callbacks.h"

#include "base/fail.h"
#include "io/damage.h"

namespace ferry::python {
namespace {

/// Calls `function(leading..., view)`. The view is released afterwards, in case the callee has kept it.
template <typename... Leading>
void call_with_view(nb::handle function, std::span<const std::byte> bytes, int access, Leading... leading) {
  const nb::gil_scoped_acquire acquired;
  if (!acquired) fail(ErrorKind::unsupported, "Python is shutting down.");
  auto* const start = const_cast<char*>(reinterpret_cast<const char*>(bytes.data()));
  const nb::object view = nb::steal(PyMemoryView_FromMemory(start, std::ssize(bytes), access));
  if (!view) throw nb::python_error();
  try {
    function(leading..., view);
  } catch (const nb::python_error&) {
    // The traceback holds the view, and outlives the buffer.
    if (!nb::steal(PyObject_CallMethod(view.ptr(), "release", nullptr))) PyErr_Clear();
    throw;
  }
  view.attr("release")();
}

class CallbackSource final : public Source {
 public:
  CallbackSource(std::string name, std::uint64_t size, nb::handle read)
      : Source(std::move(name), size, Access::bulk), read_(keep_alive(read)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    if (!out.empty()) call_with_view(read_.get(), out, PyBUF_WRITE, offset);
  }

 private:
  std::shared_ptr<PyObject> read_;
};

}  // namespace

std::shared_ptr<PyObject> keep_alive(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* kept) {
            const nb::gil_scoped_acquire acquired;
            if (acquired) Py_DECREF(kept);
          }};
}

SourcePtr callback_source(std::string name, std::uint64_t size, nb::handle read) {
  return std::make_shared<CallbackSource>(std::move(name), size, read);
}

WriteFunction callback_writer(nb::handle write) {
  return [write](std::span<const std::byte> block) { call_with_view(write, block, PyBUF_READ); };
}

Progress interruptible(const OptionalProgress& progress) {
  return [&progress](std::uint64_t done, std::uint64_t total) {
    check_signals(done, total);
    if (!progress) return;
    const nb::gil_scoped_acquire acquired;
    (*progress)(done, total);
  };
}

}  // namespace ferry::python
