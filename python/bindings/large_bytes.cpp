#include "large_bytes.h"

#include "base/fail.h"
#include "io/buffer.h"
#include "io/transfer/read_blobs.h"

namespace ferry::python {
namespace {

void read_large_bytes(const LargeBytes& bytes, std::byte* to) {
  const nb::gil_scoped_release released;
  // Threads pay only for more than this.
  if (bytes.source->size() <= kMiB) return bytes.source->read(0, {to, bytes.source->size()});
  const Blob blob = whole_blob(bytes.source);
  for (const BlobDamage& damage : read_blobs({&blob, 1}, {&to, 1}, {.progress = check_signals}))
    fail_damaged(bytes.source->name(), damage.cause);
}

/// `create` and `data_of` are the functions of Python's C API for that type.
template <typename Result>
Result read_as(const LargeBytes& bytes, PyObject* (*create)(const char*, Py_ssize_t),
               char* (*data_of)(PyObject*)) {
  auto result = nb::steal<Result>(create(nullptr, static_cast<Py_ssize_t>(bytes.source->size())));
  if (!result.is_valid()) throw nb::python_error();
  read_large_bytes(bytes, reinterpret_cast<std::byte*>(data_of(result.ptr())));
  return result;
}

}  // namespace

void bind_large_bytes(nb::module_& module) {
  nb::class_<LargeBytes>(module, "LargeBytes")
      .def_prop_ro("size", [](const LargeBytes& bytes) { return bytes.source->size(); })
      .def(
          "read_to",
          [](const LargeBytes& bytes, std::uintptr_t address) {
            read_large_bytes(bytes, to_pointer(address));
          },
          "address"_a)
      .def("as_bytes",
           [](const LargeBytes& bytes) {
             return read_as<nb::bytes>(bytes, PyBytes_FromStringAndSize, PyBytes_AsString);
           })
      .def("as_bytearray", [](const LargeBytes& bytes) {
        return read_as<nb::bytearray>(bytes, PyByteArray_FromStringAndSize, PyByteArray_AsString);
      });
}

}  // namespace ferry::python
