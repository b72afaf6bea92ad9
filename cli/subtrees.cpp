#include "subtrees.h"

#include <set>
#include <unordered_map>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

constexpr std::uint64_t kBarColumns = 24;

struct Subtree {
  std::string_view path;
  std::size_t tensors = 0;
  std::uint64_t nbytes = 0;  ///< This is the size of the storages, each counted once.
  std::vector<std::size_t> children{};
};

/// Returns the position at which each of a printed path's first `depth` levels ends. A quoted key is one
/// level.
std::vector<std::size_t> level_ends(std::string_view path, std::size_t depth) {
  std::vector<std::size_t> ends;
  bool quoted = false;
  for (std::size_t i = 0; i <= path.size() && ends.size() < depth; ++i) {
    if (i == path.size() ||
        (!quoted && (path[i] == '/' || (path[i] == '.' && i > 0 && path[i - 1] != '/')))) {
      ends.push_back(i);
    } else if (path[i] == '"') {
      quoted = !quoted;
    } else if (path[i] == '\\') {
      ++i;
    }
  }
  return ends;
}

/// Returns the totals of each subtree. The first element covers the whole inventory.
std::vector<Subtree> tally(const Inventory& inventory, std::size_t depth) {
  std::vector<Subtree> subtrees(1);
  std::unordered_map<std::string_view, std::size_t> by_path;
  std::set<std::pair<std::size_t, std::uint32_t>> counted;
  for (const TensorRow& row : inventory.tensors) {
    const auto add_to = [&](std::size_t index) {
      ++subtrees[index].tensors;
      if (row.storage && counted.emplace(index, *row.storage).second)
        subtrees[index].nbytes += row.storage_nbytes;
    };
    std::size_t parent = 0;
    add_to(parent);
    for (const std::size_t end : level_ends(row.path, depth)) {
      const auto [found, is_new] =
          by_path.try_emplace(std::string_view(row.path).substr(0, end), subtrees.size());
      if (is_new) {
        subtrees[parent].children.push_back(subtrees.size());
        subtrees.push_back({found->first});
      }
      add_to(parent = found->second);
    }
  }
  return subtrees;
}

}  // namespace

std::string describe_subtrees(const Inventory& inventory, std::size_t depth, bool as_json) {
  using Align = detail::Table::Align;
  const std::vector<Subtree> subtrees = tally(inventory, depth);
  const Subtree& whole = subtrees.front();
  detail::JsonWriter json;
  json.begin_object().field("format", inventory.format).key("subtrees").begin_array();
  detail::Table table({Align::left, Align::right, Align::right, Align::right, Align::left});
  for (const char* heading : {"PATH", "TENSORS", "SIZE", "SHARE", ""})
    table.add(heading, detail::Style::bold);

  for (std::vector<std::size_t> pending(whole.children.rbegin(), whole.children.rend()); !pending.empty();) {
    const Subtree& subtree = subtrees[pending.back()];
    pending.pop_back();
    pending.insert(pending.end(), subtree.children.rbegin(), subtree.children.rend());
    json.begin_object()
        .field("path", subtree.path)
        .field("tensors", subtree.tensors)
        .field("nbytes", subtree.nbytes)
        .end_object();
    const double share =
        whole.nbytes == 0 ? 0 : static_cast<double>(subtree.nbytes) / static_cast<double>(whole.nbytes);
    std::string bar;
    for (double filled = 0.5; filled < share * kBarColumns; ++filled) bar += "█";
    table.add(subtree.path).add(std::to_string(subtree.tensors)).add(detail::human_size(subtree.nbytes));
    table.add(detail::text("{:.0f}%", 100 * share)).add(bar, detail::Style::accent);
  }
  if (as_json) return json.end_array().end_object().finish();
  return table.render(use_colour()) + detail::text("{}, {} of storage\n",
                                                   detail::counted(whole.tensors, "tensor"),
                                                   detail::human_size(whole.nbytes));
}

}  // namespace ferry::cli
