// The keys of a state dict cross as `str`. A key may hold lone surrogates, which nanobind's own conversion of
// std::string refuses, so keys are converted as a pickle stores them.
#pragma once

#include "bindings.h"

namespace ferry::python {

using Keys = std::vector<nb::str>;

inline nb::str to_key(std::string_view bytes) {
  return nb::str(nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "surrogatepass"));
}

template <typename Strings>
Keys to_keys(const Strings& strings) {
  Keys keys;
  keys.reserve(strings.size());
  for (const std::string& bytes : strings) keys.push_back(to_key(bytes));
  return keys;
}

inline std::vector<std::string> from_keys(const Keys& keys) {
  std::vector<std::string> strings;
  strings.reserve(keys.size());
  for (const nb::str& key : keys) strings.push_back(to_bytes(key));
  return strings;
}

}  // namespace ferry::python
