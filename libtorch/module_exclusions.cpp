#include "module_exclusions.h"

#include <unordered_map>

#include "base/text.h"
#include "bridge.h"

namespace ferry::detail {
namespace {

constexpr std::int64_t kHashedElements = 1 << 20;  ///< This many are copied from a device at a time.

std::string fingerprint_of(const at::Tensor& tensor) {
  Sha256 hash;
  const std::string header =
      fingerprint_header(c10::getDtypeNames(tensor.scalar_type()).first, tensor.sizes().vec());
  hash.update(std::as_bytes(std::span(header)));
  const at::Tensor values = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1);
  for (std::int64_t start = 0; start < values.numel(); start += kHashedElements) {
    const at::Tensor on_host = values.slice(0, start, start + kHashedElements).cpu();
    hash.update({static_cast<const std::byte*>(on_host.const_data_ptr()), on_host.nbytes()});
  }
  return to_fingerprint(hash);
}

std::vector<std::string> keys_of(const NamedTensors& tensors) {
  std::vector<std::string> keys;
  keys.reserve(tensors.size());
  for (const auto& [key, tensor] : tensors) keys.push_back(key);
  return keys;
}

}  // namespace

KeySelectors checked_selectors(const std::vector<std::string>& exclude, const NamedTensors& tensors) {
  KeySelectors selectors(exclude);
  selectors.require_matches("the module", keys_of(tensors));
  return selectors;
}

LeftOut keys_left_out(const NamedTensors& tensors, const Document& document, const LoadOptions& options) {
  const std::vector<std::string> keys = keys_of(tensors);
  KeySelectors(options.exclude).require_matches("the module", keys);

  // A C++ module does not declare that it has frozen weights, so it and each submodule take an entry of
  // fingerprints if the file has one. It may hold such a weight as a parameter or as a buffer.
  KeySet prefixes{""};
  for (const std::string& key : keys) {
    for (auto dot = key.find('.'); dot != std::string::npos; dot = key.find('.', dot + 1))
      prefixes.insert(key.substr(0, dot + 1));
  }
  std::vector<Exclusion> exclusions{{"", options.exclude}};
  for (const std::string& prefix : prefixes) exclusions.push_back({prefix});

  const std::unordered_map<std::string, at::Tensor> by_key(tensors.begin(), tensors.end());
  // Without `strict`, a weight that differs is only one more key that the file does not supply.
  std::vector<std::string> tolerated;
  const auto differs = [&](const std::string& key, const std::string& fingerprint) {
    const at::Tensor& tensor = by_key.at(key);
    require_memory(key, tensor);
    if (is_dense(tensor) && fingerprint_of(tensor) == fingerprint) return false;
    if (!options.strict) tolerated.push_back(key);
    return options.strict;
  };
  LeftOut left_out =
      find_left_out(document, {exclusions, keys, keys, differs}, options.strict, ApiLanguage::cpp);
  for (const std::string& key : tolerated) left_out.keys.erase(key);
  if (!tolerated.empty())
    warn({document.name + " was saved beside other frozen weights than this module has: " +
          escaped(listed(tolerated)) + "."});
  return left_out;
}

}  // namespace ferry::detail
