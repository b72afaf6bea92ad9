// Opening and writing, by path or through Python's file objects.
#include "base/fail.h"
#include "callback_source.h"
#include "formats/formats.h"
#include "io/damage.h"
#include "io/sources/file_source.h"
#include "ops/save.h"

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
  CallbackSource(std::string name, std::uint64_t size, nb::object read)
      : Source(std::move(name), size, Access::bulk), read_(std::move(read)) {}
  CallbackSource(const CallbackSource&) = delete;
  CallbackSource& operator=(const CallbackSource&) = delete;
  ~CallbackSource() override {
    const nb::gil_scoped_acquire acquired;
    const nb::handle read = read_.release();
    if (acquired) read.dec_ref();
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    require_within(*this, offset, out.size());
    if (!out.empty()) call_with_view(read_, out, PyBUF_WRITE, offset);
  }

 private:
  nb::object read_;
};

class CallbackSink final : public Sink {
 public:
  explicit CallbackSink(nb::handle write) : write_(write) {}
  [[nodiscard]] bool sequential() const override { return true; }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> block) override {
    call_with_view(write_, block, PyBUF_READ);
  }
  void commit() override {}

 private:
  nb::handle write_;
};

std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

Held open_source(const SourcePtr& source) {
  return Held(without_gil([&] { return open_document(source); }));
}

Held open_path(const nb::bytes& path) {
  return Held(without_gil([name = from_bytes(path)] { return open_document(name); }));
}

/// The part of an open file from `start` on. Its position is not used.
Held open_descriptor(int descriptor, std::uint64_t start, std::uint64_t end, const nb::bytes& name) {
  const std::string file = escaped(from_bytes(name));
  const SourcePtr whole = file_source(file, os::duplicate(descriptor, file), end);
  return open_source(start == 0 ? whole : slice_source(whole, start, end - start));
}

Held open_bytes(const nb::bytes& data, std::uint64_t start, const nb::bytes& name) {
  const std::span bytes(static_cast<const std::byte*>(data.data()), data.size());
  Held held = open_source(
      memory_source(escaped(from_bytes(name)), bytes.subspan(std::min(start, bytes.size())), nullptr));
  held.owners.emplace_back(data);
  return held;
}

Held open_callback(nb::object read, std::uint64_t size, const nb::bytes& name) {
  return open_source(callback_source(escaped(from_bytes(name)), size, std::move(read)));
}

/// Writes to the file `name`, or through `write` if that is not None. Returns the warnings.
std::vector<std::string> write(const Held& held, const nb::bytes& name, nb::handle write, bool durable) {
  return without_gil([&, path = from_bytes(name), by_path = write.is_none()] {
    const OutputPlan plan = plan_output(held.document, format_for_name(path));
    const std::unique_ptr<Sink> sink =
        by_path ? create_file(path, durable) : std::make_unique<CallbackSink>(write);
    write_output(held.document, plan, *sink, check_signals);
    return plan.warnings;
  });
}

}  // namespace

SourcePtr callback_source(std::string name, std::uint64_t size, nb::object read) {
  return std::make_shared<CallbackSource>(std::move(name), size, std::move(read));
}

void bind_files(nb::module_& module) {
  module.def("open_path", open_path);
  module.def("open_descriptor", open_descriptor);
  module.def("open_bytes", open_bytes);
  module.def("open_callback", open_callback);
  module.def("write", write, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace ferry::python
