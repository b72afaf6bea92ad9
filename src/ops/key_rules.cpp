#include "ops/key_rules.h"

#include <tuple>

#include "base/fail.h"
#include "graph/selector.h"

namespace ferry::detail {
namespace {

/// Each holds the start and the end of a part of a key, and the text that replaces it.
using Splices = std::set<std::tuple<std::size_t, std::size_t, std::string_view>>;

/// The dots around a piece are left out if they stay, so that another rule can change the piece next to it.
void add_splice(Splices& splices, std::size_t at, std::string_view from, std::string_view to) {
  if (from == to) return;
  if (from.starts_with('.') && to.starts_with('.')) {
    ++at;
    from.remove_prefix(1);
    to.remove_prefix(1);
  }
  if (from.ends_with('.') && to.ends_with('.')) {
    from.remove_suffix(1);
    to.remove_suffix(1);
  }
  splices.emplace(at, at + from.size(), to);
}

}  // namespace

std::string KeyRules::rewrite(std::string_view key, bool is_whole) const {
  Splices splices;
  for (std::size_t end = key.size(); end != std::string_view::npos;
       end = end == 0 ? std::string_view::npos : key.rfind('.', end - 1)) {
    const auto found = stems.find(key.substr(0, end));
    if (found == stems.end()) continue;
    add_splice(splices, 0, found->first, found->second);
    break;
  }
  for (const auto& [from, to] : patterns) {
    std::vector<std::size_t> positions = locate_literals(from, key);
    // What follows a final `*` belongs at the end of the whole key.
    if (!is_whole && !positions.empty() && from.back().empty()) positions.pop_back();
    for (std::size_t i = 0; i < positions.size(); ++i) add_splice(splices, positions[i], from[i], to[i]);
  }

  std::string result;
  std::size_t done = 0;
  for (const auto& [begin, end, replacement] : splices) {
    if (begin < done) {
      fail(ErrorKind::argument, text("the key {} is given two new names.", escaped(key)),
           "Two rules change the same part of it. Narrow one of them, or rename in two steps.");
    }
    result.append(key.substr(done, begin - done)).append(replacement);
    done = end;
  }
  result += key.substr(done);
  return result.starts_with(prefix) ? result.substr(prefix.size()) : result;
}

std::string KeyRules::apply_to_module(std::string_view module) const {
  if (module.empty()) return {};
  const std::string start = apply_to_prefix(text("{}.", module));
  if (start.empty()) return {};
  return start.ends_with('.') ? start.substr(0, start.size() - 1) : std::string(module);
}

}  // namespace ferry::detail
