// Binds an atomic output for bytes that Python produces, as PyTorch's own writer does.
#include "bindings.h"
#include "io/stream_writer.h"

namespace ferry::python {
namespace {

/// Closing it before the commit discards the output.
struct StreamOutput {
  std::unique_ptr<StreamWriter> writer;

  StreamWriter& open() const {
    if (!writer) throw nb::value_error("The output is closed.");
    return *writer;
  }
};

void write_buffer(StreamOutput& output, nb::handle data) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(data.ptr(), &buffer, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(&buffer, PyBuffer_Release);
  without_gil([&] {
    output.open().write({static_cast<const std::byte*>(buffer.buf), static_cast<std::size_t>(buffer.len)});
  });
}

}  // namespace

void bind_stream_output(nb::module_& module) {
  nb::class_<StreamOutput>(module, "StreamOutput")
      .def_static(
          "create",
          [](const nb::bytes& path, bool durable) {
            return without_gil([durable, name = as_view(path)] {
              return StreamOutput{std::make_unique<StreamWriter>(create_file(name, durable))};
            });
          },
          "path"_a, "durable"_a)
      .def("write", write_buffer, "data"_a)
      .def(
          "skip", [](StreamOutput& output, std::uint64_t size) { output.open().skip(size); }, "size"_a,
          Released())
      .def(
          "commit", [](StreamOutput& output) { output.open().commit(); }, Released())
      .def(
          "close", [](StreamOutput& output) { output.writer.reset(); }, Released());
}

}  // namespace ferry::python
