// What the files of the extension share. It links no PyTorch, so one build serves every version.
#pragma once

#include <nanobind/nanobind.h>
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

#include "graph/document.h"
#include "tensorferry/progress.h"

namespace ferry::python {

namespace nb = nanobind;
using namespace detail;  // NOLINT(google-build-using-namespace)

/// A document, and the Python objects whose memory its blobs borrow.
struct Held {
  Held() = default;
  explicit Held(Document opened) : document(std::move(opened)) {}
  Held(Held&&) = default;
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  Held& operator=(Held&&) = delete;
  ~Held() = default;

  std::vector<nb::object> owners;  ///< By StorageId, for the object that is being saved.
  Document document;
};

/// Raises a pending KeyboardInterrupt, or whatever else a signal handler raises. Needs no GIL.
void check_signals(std::uint64_t done, std::uint64_t total);

template <typename Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

/// Text of any bytes, and back. What is not UTF-8 travels as surrogates, as in file names.
[[nodiscard]] nb::str to_str(std::string_view bytes);
[[nodiscard]] std::string to_bytes(nb::handle text);

[[nodiscard]] std::vector<Device> to_devices(const std::vector<std::string>& tags);

inline std::byte* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void bind_capture(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_document(nb::module_& module);
void bind_exclusions(nb::module_& module);
void bind_files(nb::module_& module);
void bind_inventory(nb::module_& module);
void bind_live_inventory(nb::module_& module);
void bind_loading(nb::module_& module);
void bind_selectors(nb::module_& module);
void bind_state(nb::module_& module);

}  // namespace ferry::python
