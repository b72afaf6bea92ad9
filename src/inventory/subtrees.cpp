#include "inventory/subtrees.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"
#include "inventory/folding.h"
#include "inventory/size_walk.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kBarColumns = 24;

struct Subtree {
  std::string_view path;
  SubtreeSizes sizes{};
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
  const auto for_each_level = [&](std::string_view path, const auto& add_to) {
    std::size_t parent = 0;
    add_to(parent);
    for (const std::size_t end : level_ends(path, depth)) {
      const auto [found, is_new] = by_path.try_emplace(path.substr(0, end), subtrees.size());
      if (is_new) {
        subtrees[parent].children.push_back(subtrees.size());
        subtrees.push_back({found->first});
      }
      add_to(parent = found->second);
    }
  };
  std::set<std::pair<std::size_t, std::uint32_t>> counted;
  for (const TensorRow& row : inventory.tensors) {
    for_each_level(row.path, [&](std::size_t index) {
      ++subtrees[index].sizes.tensors;
      if (row.storage && counted.emplace(index, *row.storage).second)
        subtrees[index].sizes.nbytes += row.storage_nbytes;
    });
  }
  for (const OtherData& data : inventory.other_data)
    for_each_level(data.path, [&](std::size_t index) { subtrees[index].sizes.other_nbytes += data.nbytes; });
  return subtrees;
}

struct SubtreeLine {
  std::string path;
  SubtreeSizes sizes;
  std::size_t count = 1;
};

/// Returns the lines depth first. The first covers the whole inventory.
std::vector<SubtreeLine> subtree_lines(const Inventory& inventory, const ListOptions& options) {
  std::vector<Subtree> subtrees = tally(inventory, options.depth.value_or(1));
  std::vector<const Subtree*> ordered;
  for (std::vector<std::size_t> pending{0}; !pending.empty();) {
    Subtree& subtree = subtrees[pending.back()];
    pending.pop_back();
    ordered.push_back(&subtree);
    if (options.by_size) {
      std::ranges::stable_sort(subtree.children, std::greater<>(),
                               [&](std::size_t child) { return subtrees[child].sizes.total(); });
    }
    pending.insert(pending.end(), subtree.children.rbegin(), subtree.children.rend());
  }
  std::vector<FoldInput> inputs;
  inputs.reserve(ordered.size());
  for (const Subtree* subtree : ordered)
    inputs.push_back({subtree->path, text("{} {}", subtree->sizes.tensors, subtree->sizes.total())});
  std::vector<SubtreeLine> lines;
  for (Fold& fold : options.fold ? fold_paths(inputs) : unfolded_paths(inputs)) {
    const SubtreeSizes& each = ordered[fold.members.front()]->sizes;
    const std::size_t count = fold.members.size();
    lines.push_back({std::move(fold.path),
                     {count * each.tensors, count * each.nbytes, count * each.other_nbytes},
                     count});
  }
  return lines;
}

}  // namespace

std::string subtrees_as_text(const Inventory& inventory, const ListOptions& options) {
  using Align = Table::Align;
  const std::vector<SubtreeLine> lines = subtree_lines(inventory, options);
  const SubtreeSizes& whole = lines.front().sizes;
  // The bars give way before the paths do. The numbers take up to 30 columns.
  std::size_t taken = 30;
  for (const SubtreeLine& line : lines) taken = std::max(taken, display_width(line.path) + 30);
  const std::size_t room = text_width() == 0 ? kBarColumns : text_width() - std::min(text_width(), taken);
  Table table({Align::left, Align::right, Align::right, Align::right, Align::left});
  for (const char* heading : {"PATH", "TENSORS", "SIZE", "SHARE", ""}) table.add(heading, Style::bold);
  for (const SubtreeLine& line : std::span(lines).subspan(1)) {
    const double share =
        whole.total() == 0 ? 0 : static_cast<double>(line.sizes.total()) / static_cast<double>(whole.total());
    std::string bar;
    const double length = std::min(share, 1.0) * static_cast<double>(std::min(room, kBarColumns));
    for (std::size_t filled = 0; static_cast<double>(filled) + 0.5 < length; ++filled) bar += "█";
    table.add(line.path).add(std::to_string(line.sizes.tensors)).add(human_size(line.sizes.total()));
    table.add(text("{:.0f}%", 100 * share)).add(bar, Style::accent);
  }
  return text(
      "{}{}, {} of storage{}\n", table.render(options.colour), counted(whole.tensors, "tensor"),
      human_size(whole.nbytes),
      whole.other_nbytes == 0 ? "" : text(", and {} outside tensors", human_size(whole.other_nbytes)));
}

std::string subtrees_as_json(const Inventory& inventory, const ListOptions& options) {
  const std::vector<SubtreeLine> lines = subtree_lines(inventory, options);
  JsonWriter json;
  json.begin_object().field("format", inventory.format).key("subtrees").begin_array();
  for (const SubtreeLine& line : std::span(lines).subspan(1)) {
    json.begin_object()
        .field("path", line.path)
        .field("tensors", line.sizes.tensors)
        .field("nbytes", line.sizes.nbytes);
    if (line.sizes.other_nbytes != 0) json.field("other_nbytes", line.sizes.other_nbytes);
    if (options.fold) json.field("count", line.count);
    json.end_object();
  }
  return json.end_array().end_object().finish();
}

}  // namespace ferry::detail
