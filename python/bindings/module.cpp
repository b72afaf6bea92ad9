// Defines the module, and converts errors and text for Python.
#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/text.h"
#include "load/device_errors.h"
#include "os/os.h"
#include "records.h"
#include "tensorferry/error.h"

namespace ferry::python {
namespace {

const char* exception_name(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::damaged: return "DamagedFileError";
    case ErrorKind::unsafe: return "UnsafeFileError";
    case ErrorKind::device: return "DeviceError";
    case ErrorKind::argument:
    case ErrorKind::no_match: return "ArgumentError";
    default: return "Error";
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::str cause = to_str(error.cause());
    const nb::str remedy = to_str(error.remedy());
    nb::object raised;
    if (error.kind() == ErrorKind::io) {
      // Given an errno, OSError becomes the subclass that `open` would raise.
      raised = nb::handle(PyExc_OSError)(error.system_code(), to_str(error.what()));
      raised.attr("cause") = cause;
      raised.attr("remedy") = remedy;
    } else {
      const nb::object type = nb::module_::import_("tensorferry._errors").attr(exception_name(error.kind()));
      raised = type(cause, nb::arg("remedy") = remedy);
    }
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

}  // namespace

void check_signals(std::uint64_t /*done*/, std::uint64_t /*total*/) {
  const nb::gil_scoped_acquire acquired;
  if (acquired && PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::str to_str(std::string_view bytes) {
  PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "surrogateescape");
  if (text == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(text);
}

std::string to_bytes(nb::handle text) {
  // "surrogatepass" is how a pickle holds a key with lone surrogates.
  PyObject* encoded = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass");
  if (encoded == nullptr) throw nb::python_error();
  const auto bytes = nb::steal<nb::bytes>(encoded);
  return {bytes.c_str(), bytes.size()};
}

}  // namespace ferry::python

NB_MODULE(_core, module) {
  using namespace ferry::python;  // NOLINT(google-build-using-namespace)
  nb::set_leak_warnings(false);   // Objects that are alive at exit are no fault of the user's.
  nb::register_exception_translator(translate);
  module.doc() =
      "The engine, as python/bindings exposes it. None of this is public. `make stub` writes the stub.";
  module.attr("version") = FERRY_VERSION;
  module.def(
      "escaped", [](const nb::str& raw) { return escaped(to_bytes(raw)); }, "raw"_a);
  module.def("parse_dtype", parse_dtype, "typed"_a);
  module.def("human_size", human_size, "nbytes"_a);
  module.def("parse_size", parse_size, "typed"_a);
  // Python's os.execv would not wait for the program on Windows, or pass on its status.
  module.def(
      "replace_process",
      [](const std::vector<nb::bytes>& line) {
        std::vector<std::string> words(line.size());
        std::ranges::transform(line, words.begin(), [](const nb::bytes& word) { return as_view(word); });
        fail_system(os::replace_process(words, {}).value(), "start", escaped(words.at(0)));
      },
      "words"_a);
  nb::enum_<DeviceProblem>(module, "DeviceProblem")
      .value("NONE", DeviceProblem::none)
      .value("MISMATCH", DeviceProblem::mismatch)
      .value("GENERATOR", DeviceProblem::generator)
      .value("NEEDS_HOST", DeviceProblem::needs_host)
      .value("RNG_STATE", DeviceProblem::rng_state)
      .value("NEEDS_DEVICE", DeviceProblem::needs_device)
      .value("NO_VALUES", DeviceProblem::no_values)
      .value("REPLICAS", DeviceProblem::replicas)
      .value("STORAGE", DeviceProblem::storage);
  module.def(
      "device_problem", [](const nb::str& message) { return device_problem(to_bytes(message)); },
      "message"_a);
  bind_devices(module);
  bind_inventory(module);
  bind_live_inventory(module);
  bind_selectors(module);
  bind_sieve(module);
  bind_item(module);
  bind_reports(module);
  nb::class_<PythonDocument> document(module, "Document");
  bind_checkpoint(document);
  bind_views(module, document);
  bind_document(module, document);
  bind_open(module);
  bind_loading(module);
  bind_state(module);
  bind_stream_output(module);
  bind_shards(module);
  bind_file_tree(module);
  bind_exclusions(module);
  bind_capture(module);
}
