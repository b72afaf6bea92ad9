#include "load/state_origin.h"

#include <queue>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "base/limits.h"
#include "graph/outline.h"
#include "ops/reroot.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kSubmodules = "_modules";

/// Collects the keys and values of a state dict from a tree of objects.
class StateCollector {
 public:
  explicit StateCollector(Document& document) : graph_(document.graph), outline_(document) {}

  [[nodiscard]] bool root_has(std::string_view name) const { return find(0, name) != kNoEntry; }

  void add_root_attributes() {
    for (const EntryId id : contents(0)) {
      if (is_named(id)) add(outline_[id].segment.text, id);
    }
  }

  /// A scripted module has its tensors and submodules as attributes. A pickled one has them in three dicts.
  void add_modules(bool scripted) {
    pending_.emplace("", 0);
    for (std::size_t visited = 0; !pending_.empty(); pending_.pop(), ++visited) {
      if (visited + pending_.size() > kMaxNodes / 100)
        fail_limit(outline_.document().name, "it has too many submodules");
      const auto& [prefix, module] = pending_.front();
      std::unordered_set<std::string_view> unsaved;
      for (const EntryId id : contents(find(module, "_non_persistent_buffers_set"))) {
        if (graph_.is(outline_[id].node, Kind::string)) unsaved.insert(graph_.bytes(outline_[id].node));
      }
      const std::vector<EntryId> tables =
          scripted
              ? std::vector{module}
              : std::vector{find(module, "_parameters"), find(module, "_buffers"), find(module, kSubmodules)};
      for (const EntryId table : tables) add_members(table, prefix, unsaved);
    }
  }

  [[nodiscard]] NodeId finish() { return graph_.add_container(Kind::dict, pairs_); }

 private:
  [[nodiscard]] bool is_named(EntryId id) const { return outline_[id].segment.type == Segment::Type::name; }

  /// Returns the children of an entry, even if the outline lists them under an earlier path to the same
  /// object. A reference back to an enclosing object has none, since following it would never end.
  [[nodiscard]] std::vector<EntryId> contents(EntryId id) const {
    if (id == kNoEntry) return {};
    const EntryId first = outline_[id].same_as;
    return outline_.children(first != kNoEntry && outline_[first].end <= id ? first : id);
  }

  [[nodiscard]] EntryId find(EntryId holder, std::string_view name) const {
    for (const EntryId id : contents(holder)) {
      if (outline_[id].segment.is_name(name)) return id;
    }
    return kNoEntry;
  }

  void add(std::string_view key, EntryId value) {
    pairs_.insert(pairs_.end(), {graph_.add_string(key), outline_[value].node});
  }

  void add_members(EntryId table, const std::string& prefix,
                   const std::unordered_set<std::string_view>& unsaved) {
    for (const EntryId id : contents(table)) {
      const std::string_view name = outline_[id].segment.text;
      if (!is_named(id) || unsaved.contains(name)) continue;
      const Kind kind = graph_.kind(outline_[id].node);
      if (kind == Kind::tensor) add(text("{}{}", prefix, name), id);
      if (kind == Kind::object || kind == Kind::dict) pending_.emplace(text("{}{}.", prefix, name), id);
    }
  }

  Graph& graph_;
  Outline outline_;
  std::queue<std::pair<std::string, EntryId>> pending_;  ///< Each module has the prefix of its keys.
  std::vector<NodeId> pairs_;
};

}  // namespace

std::string StateOrigin::root_of(std::string_view submodule) const {
  std::string path = path_prefix;
  while (true) {
    const std::size_t dot = layout == Layout::dict ? std::string_view::npos : submodule.find('.');
    if (layout == Layout::pickled_module) path.append(kSubmodules).append("/");
    append_segment(path, Segment::name(submodule.substr(0, dot)));
    if (dot == std::string_view::npos) return path;
    path += '/';
    submodule.remove_prefix(dot + 1);
  }
}

std::string root_path_prefix(const Document& document, const std::optional<std::string>& root) {
  if (!root) return {};
  const Outline outline(document);
  const RootChoice choice = choose_root(outline, *root, std::vector<bool>(outline.size()));
  std::string prefix = choice.entry == 0 ? "" : outline.path(choice.entry) + '/';
  if (!choice.prefix.empty()) append_segment(prefix, Segment::name(choice.prefix));
  return prefix;
}

StateOrigin::Layout flatten_to_state_dict(Document& document) {
  using Layout = StateOrigin::Layout;
  const Graph& graph = document.graph;
  const bool scripted = document.format == Format::torchscript;
  const bool is_mapping =
      graph.mapping(document.root) != kNoNode || graph.is_call(document.root, "collections", "OrderedDict");
  if (!is_mapping && !graph.is(document.root, Kind::object)) return Layout::dict;
  if (is_mapping && !scripted && graph.find(document.root, "_parameters") == kNoNode) return Layout::dict;

  document.constants = kNoNode;
  StateCollector collector(document);
  const Layout layout = scripted                            ? Layout::scripted_module
                        : collector.root_has("_parameters") ? Layout::pickled_module
                                                            : Layout::dict;
  layout == Layout::dict ? collector.add_root_attributes() : collector.add_modules(scripted);
  document.root = collector.finish();
  return layout;
}

}  // namespace ferry::detail
