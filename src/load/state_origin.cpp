#include "load/state_origin.h"

#include <vector>

#include "base/text.h"
#include "graph/outline.h"
#include "ops/prune.h"
#include "ops/rename.h"
#include "ops/reroot.h"

namespace ferry::detail {

std::string StateOrigin::root_of(std::string_view submodule) const {
  std::string path = path_prefix;
  while (true) {
    const std::size_t dot = layout == Layout::dict ? std::string_view::npos : submodule.find('.');
    if (layout == Layout::pickled_module) path += "_modules/";
    append_segment(path, Segment::name(submodule.substr(0, dot)));
    if (dot == std::string_view::npos) return path;
    path += '/';
    submodule.remove_prefix(dot + 1);
  }
}

std::string root_path_prefix(const Document& document, const std::optional<std::string>& root) {
  if (!root) return {};
  const Outline outline(document, {.root = root});
  const RootChoice choice = choose_root(outline, *root, std::vector<bool>(outline.size()));
  std::string prefix = choice.entry == 0 ? "" : outline.path(choice.entry) + '/';
  if (!choice.prefix.empty()) append_segment(prefix, Segment::name(choice.prefix));
  return prefix;
}

std::vector<std::string> dropped_keys(Document& document, const Edits& edits) {
  if (edits.keep.empty() && edits.drop.empty()) return {};
  // The opposite edit is made and then undone: the tensors that `edits` keep are removed, and the rest
  // renamed.
  const Outline input(document, focus_of(edits));
  const std::vector<bool> removals = choose_removals(input, edits);
  std::vector<bool> kept(input.size());
  for (EntryId id = 1; id < input.size(); id = removals[id] || kept[id] ? input[id].end : id + 1)
    kept[id] = !removals[id] && input.is_tensor(id);
  std::optional root = edits.root ? choose_root(input, *edits.root, removals) : RootChoice();
  Transaction undone;
  EditReport ignored;
  remove_entries(document, input, kept, undone);
  rename_keys(document, input, {.rename = edits.rename}, root, undone, ignored);
  const RootChoice chosen = root.value_or(RootChoice());
  undone.assign(document.root, input[chosen.entry].node);

  const Outline rest(document);
  std::vector<std::string> keys;
  if (const ModuleLayout layout = module_layout(document); layout != ModuleLayout::dict) {
    for (const ModuleTensor& tensor : module_tensors(rest, layout)) keys.push_back(tensor.key);
    return keys;
  }
  for (const EntryId id : rest.children(0)) {
    const std::string_view key = rest[id].segment.text;
    if (key.starts_with(chosen.prefix)) keys.emplace_back(key.substr(chosen.prefix.size()));
  }
  return keys;
}

void flatten_to_state_dict(Document& document, const WantsTensor& wants, StateOrigin& origin) {
  Graph& graph = document.graph;
  origin.layout = module_layout(document);
  const bool is_mapping =
      graph.mapping(document.root) != kNoNode || graph.is_call(document.root, "collections", "OrderedDict");
  const bool is_final =
      origin.layout == ModuleLayout::dict && (is_mapping || !graph.is(document.root, Kind::object));
  if (is_final && !document.program) return;

  const Outline outline(document);
  std::vector<NodeId> pairs;
  if (origin.layout != ModuleLayout::dict) {
    for (const ModuleTensor& tensor : module_tensors(outline, origin.layout)) {
      if (origin.layout == ModuleLayout::pickled_module || wants(tensor))
        pairs.insert(pairs.end(), {graph.add_string(tensor.key), tensor.node});
    }
  } else {
    for (const EntryId id : outline.children(0)) {
      if (outline[id].segment.type == Segment::Type::name)
        pairs.insert(pairs.end(), {graph.add_string(outline[id].segment.text), outline[id].node});
    }
  }
  if (document.program) origin.left_behind = tensors_left_behind(outline, pairs);
  Transaction transaction;
  replace_program(document, is_final ? document.root : graph.add_container(Kind::dict, pairs), transaction);
  transaction.commit();
}

std::vector<std::string> left_behind_warnings(const Document& document, const StateOrigin& origin) {
  if (origin.left_behind.empty()) return {};
  return {text("{} has tensors outside its state dict, which are not loaded: {}.", document.name,
               listed(origin.left_behind))};
}

}  // namespace ferry::detail
