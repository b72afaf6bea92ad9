// Opens a checkpoint from a path, a URL, a descriptor, a bytes object or a Python function.
#include <cerrno>

#include "base/text.h"
#include "callbacks.h"
#include "formats/formats.h"
#include "io/sources/file_source.h"
#include "urls.h"

namespace ferry::python {
namespace {

/// `urls` serves the path if it is a URL's name.
PythonDocument open_path(const nb::bytes& path, nb::handle urls) {
  const UrlScope scope(python_urls(urls));
  return PythonDocument(without_gil([name = as_view(path)] { return Checkpoint::open(name); }));
}

PythonDocument open_source(const SourcePtr& source) {
  return PythonDocument(without_gil([&] { return CheckpointState::wrap(open_document(source)); }));
}

/// Opens the part of an open file from `start` on. It neither uses nor changes the file's position.
PythonDocument open_descriptor(int descriptor, std::uint64_t start, std::uint64_t end,
                               const nb::bytes& name) {
  const std::string file = escaped(as_view(name));
  const SourcePtr whole = file_source(file, os::duplicate(descriptor, file), end);
  PythonDocument opened = open_source(start == 0 ? whole : slice_source(whole, start, end - start));
  opened.document.inputs = {whole};
  return opened;
}

PythonDocument open_bytes(const nb::bytes& data, std::uint64_t start, const nb::bytes& name) {
  const std::span bytes(static_cast<const std::byte*>(data.data()), data.size());
  return PythonDocument(without_gil([&, file = as_view(name), owner = keep_alive(data)] {
    return Checkpoint::from_memory(bytes.subspan(std::min<std::uint64_t>(start, bytes.size())), file, owner);
  }));
}

PythonDocument open_callback(const ReadCallback& read, std::uint64_t size, const nb::bytes& name) {
  return open_source(callback_source(escaped(as_view(name)), size, read));
}

}  // namespace

void bind_open(nb::module_& module) {
  module.def("open_path", open_path, "path"_a, "urls"_a = nb::none());
  bind_urls(module);
  module.def("open_descriptor", open_descriptor, "descriptor"_a, "start"_a, "end"_a, "name"_a);
  module.def("open_bytes", open_bytes, "data"_a, "start"_a, "name"_a);
  module.def("open_callback", open_callback, "read"_a, "size"_a, "name"_a);
}

}  // namespace ferry::python
