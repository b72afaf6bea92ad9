// Binds the rules behind `exclude` and `exclude_frozen`.
#include "load/exclusions.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>

#include "base/text.h"
#include "keys.h"
#include "records.h"

namespace ferry::python {

/// An Exclusion whose prefix is still a Python string.
struct ExclusionRow {
  nb::str prefix;
  std::optional<std::vector<std::string>> selectors;
};

template <>
struct Record<ExclusionRow> {
  static constexpr auto kClass = python_class("tensorferry._loading.rows.Exclusion");
  static constexpr std::tuple kFields{Field{"prefix", &ExclusionRow::prefix},
                                      Field{"selectors", &ExclusionRow::selectors}};
};

namespace {

using KeyDiffers = std::function<bool(const nb::str& key, const std::string& fingerprint)>;

FingerprintDiffers on_bytes(const KeyDiffers& differs) {
  return [&differs](const std::string& key, const std::string& fingerprint) {
    return differs(to_key(key), fingerprint);
  };
}

using DecodedEntry = nb::typed<nb::dict, nb::str, nb::str>;

DecodedEntry decode_entry(const nb::bytes& data) {
  DecodedEntry entry;
  for (const auto& [name, fingerprint] :
       decode_fingerprints(as_view(data), text("The state dict's entry {}", kFingerprintsKey)))
    entry[to_key(name)] = fingerprint;
  return entry;
}

LeftOut check_entry(const DecodedEntry& entry, const nb::str& prefix, const Keys& parameters,
                    const Keys& present, const KeyDiffers& differs) {
  Fingerprints recorded;
  for (const auto [name, fingerprint] : entry) recorded.emplace(to_bytes(name), to_bytes(fingerprint));
  const std::vector<std::string> keys = from_keys(present);
  return check_fingerprints(recorded, to_bytes(prefix), from_keys(parameters), {keys.begin(), keys.end()},
                            on_bytes(differs), "The checkpoint");
}

LeftOut left_out_of(const PythonDocument& wrapper, const std::vector<ExclusionRow>& exclusions,
                    const Keys& tensors, const Keys& parameters, const KeyDiffers& differs, bool strict) {
  ExcludingModule module{{}, from_keys(tensors), from_keys(parameters), on_bytes(differs)};
  for (const ExclusionRow& row : exclusions)
    module.exclusions.push_back({to_bytes(row.prefix), row.selectors});
  return find_left_out(wrapper.document, module, strict, ApiLanguage::python);
}

void bind_fingerprints(nb::module_& module) {
  module.attr("FINGERPRINTS_KEY") = kFingerprintsKey;
  module.attr("FINGERPRINT_DIGITS") = kFingerprintDigits;
  module.def(
      "fingerprint_header",
      [](std::string_view dtype, const std::vector<std::int64_t>& shape) {
        return fingerprint_header(dtype, shape);
      },
      nb::arg("dtype"), nb::arg("shape"));
  module.def(
      "encode_fingerprints",
      [](const std::vector<std::pair<std::string, std::string>>& pairs) {
        return encode_fingerprints(pairs);
      },
      nb::arg("pairs"));
  module.def("decode_fingerprints", decode_entry, nb::arg("data"));
}

}  // namespace

void bind_exclusions(nb::module_& module) {
  bind_fingerprints(module);
  module.def(
      "uncompiled_key", [](const nb::str& key) { return to_key(uncompiled_key(to_bytes(key))); },
      nb::arg("key"));
  nb::class_<KeySelectors>(module, "KeySelectors")
      .def(nb::init<const std::vector<std::string>&>(), nb::arg("selectors"))
      .def(
          "selects",
          [](const KeySelectors& selectors, const nb::str& key) { return selectors.selects(to_bytes(key)); },
          nb::arg("key"))
      .def(
          "require_matches",
          [](const KeySelectors& selectors, std::string_view subject, const Keys& keys) {
            selectors.require_matches(subject, from_keys(keys));
          },
          nb::arg("subject"), nb::arg("keys"));
  nb::class_<LeftOut>(module, "LeftOut")
      .def(nb::init<>())
      .def_prop_ro("keys", [](const LeftOut& left_out) { return to_keys(left_out.keys); })
      .def_prop_ro("unexpected", [](const LeftOut& left_out) { return to_keys(left_out.unexpected); });
  module.def("check_fingerprints", check_entry, nb::arg("recorded"), nb::arg("prefix"), nb::arg("parameters"),
             nb::arg("present"), nb::arg("differs"));
  module.def("find_left_out", left_out_of, nb::arg("document"), nb::arg("exclusions"), nb::arg("tensors"),
             nb::arg("parameters"), nb::arg("differs"), nb::arg("strict"));
}

}  // namespace ferry::python
