// Declares what the files of the extension share. The extension links no PyTorch, so one build serves every
// version.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/checkpoint_state.h"

namespace ferry::python {

namespace nb = nanobind;
using namespace detail;  // NOLINT(google-build-using-namespace)

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

using Texts = std::vector<std::string>;

/// Runs a binding without the GIL.
using Released = nb::call_guard<nb::gil_scoped_release>;

/// This is the Python class `_core.Document`. It holds a checkpoint, and the Python objects whose memory that
/// borrows.
struct PythonDocument {
  explicit PythonDocument(Checkpoint opened)
      : checkpoint(std::move(opened)), document(CheckpointState::document_of(checkpoint)) {}
  PythonDocument(PythonDocument&&) = default;
  PythonDocument(const PythonDocument&) = delete;
  PythonDocument& operator=(const PythonDocument&) = delete;
  PythonDocument& operator=(PythonDocument&&) = delete;
  ~PythonDocument() = default;

  std::vector<nb::object> owners;  ///< While an object is saved, these own its storages, by storage id.
  Checkpoint checkpoint;
  Document& document;  ///< Loading and saving live objects work on the checkpoint's document directly.
};

/// Raises a pending KeyboardInterrupt, or whatever else a signal handler raises. The caller need not hold the
/// GIL.
void check_signals(std::uint64_t done, std::uint64_t total);

template <typename Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

/// These convert between any bytes and a str. What is not UTF-8 travels as surrogates, as in file names.
[[nodiscard]] nb::str to_str(std::string_view bytes);
[[nodiscard]] std::string to_bytes(nb::handle text);

[[nodiscard]] inline std::string_view as_view(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

inline std::byte* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void bind_capture(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_checkpoint(nb::class_<PythonDocument>& type);
void bind_document(nb::module_& module, nb::class_<PythonDocument>& type);
void bind_views(nb::module_& module, nb::class_<PythonDocument>& type);
void bind_item(nb::module_& module);
void bind_open(nb::module_& module);
void bind_reports(nb::module_& module);
void bind_exclusions(nb::module_& module);
void bind_inventory(nb::module_& module);
void bind_live_inventory(nb::module_& module);
void bind_loading(nb::module_& module);
void bind_selectors(nb::module_& module);
void bind_file_tree(nb::module_& module);
void bind_shards(nb::module_& module);
void bind_sieve(nb::module_& module);
void bind_state(nb::module_& module);
void bind_stream_output(nb::module_& module);

}  // namespace ferry::python
