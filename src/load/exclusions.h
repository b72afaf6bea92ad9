// Decides which of a module's keys a checkpoint need not have: those that `exclude` selects, and the frozen
// weights that it has fingerprints of.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/document.h"
#include "graph/selector.h"
#include "load/api_language.h"
#include "ops/fingerprints.h"

namespace ferry::detail {

using KeySet = std::set<std::string, std::less<>>;

/// Returns `key` without the `_orig_mod.` that torch.compile puts into the keys of what it wraps.
[[nodiscard]] std::string uncompiled_key(std::string_view key);

/// The selectors of `exclude`. They are matched against a module's keys, which carry no quotes or escapes.
class KeySelectors {
 public:
  explicit KeySelectors(std::span<const std::string> selectors)
      : selectors_(selectors.begin(), selectors.end()) {}

  /// A key is also selected if uncompiled_key() of it is. An entry of fingerprints is never selected.
  [[nodiscard]] bool selects(std::string_view key) const;

  /// Throws ErrorKind::no_match for a selector that selects none of `keys`. Errors call their owner
  /// `subject`.
  void require_matches(std::string_view subject, std::span<const std::string> keys) const;

 private:
  std::vector<Selector> selectors_;
};

/// Returns true if the module's parameter `key` is known not to have `fingerprint`.
using FingerprintDiffers = std::function<bool(const std::string& key, const std::string& fingerprint)>;

struct LeftOut {
  KeySet keys;  ///< These keys are not needed in the checkpoint, and are not loaded.
  std::vector<std::string>
      unexpected;  ///< These keys have a fingerprint, but the module has no such parameter.
};

/// Compares the fingerprints of the entry under `prefix` with those of the module's `parameters` that are not
/// `present` in the checkpoint. Throws ErrorKind::mismatch if any differs. Errors call the checkpoint
/// `subject`.
[[nodiscard]] LeftOut check_fingerprints(const Fingerprints& recorded, std::string_view prefix,
                                         std::span<const std::string> parameters, const KeySet& present,
                                         const FingerprintDiffers& differs, std::string_view subject);

/// One call of `exclude` or `exclude_frozen`.
struct Exclusion {
  std::string prefix;  ///< The keys of the module that it was called on start with this, such as "decoder.".
  std::optional<std::vector<std::string>> selectors{};  ///< It is empty for `exclude_frozen`.
};

/// What a front end knows about the module that is loaded into.
struct ExcludingModule {
  std::vector<Exclusion> exclusions;    ///< No fingerprint is checked for a key that an earlier one left out.
  std::vector<std::string> tensors;     ///< The keys of its parameters and buffers.
  std::vector<std::string> parameters;  ///< The keys that may have a fingerprint.
  FingerprintDiffers differs;
};

/// Applies the module's exclusions to the state dict at the document's root. Throws as check_fingerprints()
/// does and, if `strict`, also for a fingerprint of a parameter that the module lacks.
[[nodiscard]] LeftOut find_left_out(const Document& document, const ExcludingModule& module, bool strict,
                                    ApiLanguage language);

}  // namespace ferry::detail
