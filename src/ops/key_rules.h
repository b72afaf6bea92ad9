// Works out the new name of a key from the rules that apply to its dict.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferry::detail {

struct KeyRules {
  /// This maps old stems to new ones. A stem is a whole key, or its part before a dot. The longest one wins.
  std::map<std::string, std::string, std::less<>> stems{};
  /// Each pair holds the pieces of text around the wildcards of an old name, and those that replace them.
  std::set<std::pair<std::vector<std::string>, std::vector<std::string>>> patterns{};
  std::string_view prefix{};  ///< This is stripped after the rest.

  /// Applies every rule that matches. Throws ErrorKind::argument if two of them change one part of the key.
  [[nodiscard]] std::string apply(std::string_view key) const { return rewrite(key, true); }

  /// Renames the start of some keys, which ends in a dot.
  [[nodiscard]] std::string apply_to_prefix(std::string_view start) const { return rewrite(start, false); }

  /// Renames a key of a state dict's `_metadata`. Those keys are module names, so each is the part of a
  /// tensor's key before a dot.
  [[nodiscard]] std::string apply_to_module(std::string_view module) const;

 private:
  [[nodiscard]] std::string rewrite(std::string_view key, bool is_whole) const;
};

}  // namespace ferry::detail
