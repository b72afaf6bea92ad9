#include "ops/prune.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "graph/children.h"
#include "graph/selection.h"

namespace ferry::detail {
namespace {

using Slot = Entry::Slot;

bool holds_tensors(const Outline& outline, EntryId id) {
  for (EntryId inner = id; inner < outline[id].end; ++inner) {
    if (outline.is_tensor(inner)) return true;
  }
  return false;
}

/// Returns true for an entry that stays when only part of its parent is kept, because the parent cannot be
/// rebuilt or understood without it.
bool is_structure(const Outline& outline, EntryId id) {
  const Entry& entry = outline[id];
  if (entry.slot == Slot::key) return true;  // A key is kept or removed with its value.
  if (entry.is_state_dict_metadata()) return true;
  return outline.is_tensor(entry.parent) || (entry.slot == Slot::field && !holds_tensors(outline, id));
}

void choose_unkept(const Outline& outline, const std::vector<std::string>& keep,
                   std::vector<bool>& removals) {
  const std::vector<std::vector<EntryId>> kept = select_each(outline, keep);
  std::vector<bool> whole(outline.size());
  for (const std::vector<EntryId>& tops : kept) flag_subtrees(outline, tops, whole);
  std::vector<bool> needed(outline.size());
  std::vector<bool> partly_kept(outline.size());
  for (const std::vector<EntryId>& tops : kept) {
    for (EntryId id : tops) {
      for (; id != 0 && !needed[id]; id = outline[id].parent) {
        needed[id] = true;
        partly_kept[outline[id].parent] = !whole[outline[id].parent];
      }
    }
  }
  for (EntryId id = 1; id < outline.size(); ++id) {
    // The entry after a key is its value.
    if (needed[id] && outline[id].slot == Slot::key) needed[outline[id].end] = true;
    removals[id] = partly_kept[outline[id].parent] && !needed[id] && !is_structure(outline, id);
  }
}

/// Collects removals, so that each container is rewritten once.
class Remover {
 public:
  Remover(Document& document, const Outline& outline, Transaction& transaction)
      : document_(document), graph_(document.graph), outline_(outline), transaction_(transaction) {}

  /// Records the removal of one entry. It may also flag later entries in `removals`.
  void remove(EntryId id, std::vector<bool>& removals) {
    const Entry& entry = outline_[id];
    if (entry.slot == Slot::field) return remove_field(id, removals);
    positions_[entry.container].push_back(entry.position);
    const NodeId owner = outline_[entry.parent].node;
    if (entry.slot == Slot::value && entry.segment.type == Segment::Type::name &&
        graph_.is(owner, Kind::object)) {
      removed_names_[owner].insert(entry.segment.text);
    }
  }

  void finish() {
    for (const auto& [owner, names] : removed_names_) remove_attribute_aliases(owner, names);
    for (const auto& [container, positions] : positions_) rewrite(container, positions);
  }

 private:
  /// The root and the parts of a call must stay, so their contents are removed instead.
  void remove_field(EntryId id, std::vector<bool>& removals) {
    const Entry& entry = outline_[id];
    const NodeId owner = id == 0 ? kNoNode : outline_[entry.parent].node;
    if (entry.segment.text == "state" && graph_.is(owner, Kind::object)) {
      transaction_.assign(graph_.object(owner).state, kNoNode);
    } else if (entry.segment.text == "state") {
      transaction_.assign(graph_.tensor(owner).state, graph_.add_container(Kind::dict));
    } else if (id == 0 && outline_.is_tensor(0)) {
      transaction_.assign(document_.root, Graph::kNone);
    } else {
      for (const EntryId child : outline_.children(id)) removals[child] = true;
    }
  }

  /// A dict with attribute access also holds each value as an attribute, which has to be removed with the
  /// item.
  void remove_attribute_aliases(NodeId owner, const std::unordered_set<std::string_view>& names) {
    for (const NodeId dict : attribute_dicts(graph_, graph_.object(owner).state)) {
      const std::span<const NodeId> pairs = graph_.items(dict);
      for (std::uint32_t i = 0; i < pairs.size(); i += 2) {
        if (names.contains(graph_.bytes(pairs[i]))) positions_[dict].push_back(i);
      }
    }
  }

  void rewrite(NodeId container, const std::vector<std::uint32_t>& positions) {
    const Kind kind = graph_.kind(container);
    std::vector<NodeId> items(graph_.items(container).begin(), graph_.items(container).end());
    for (const std::uint32_t position : positions) {
      // An item of a list or tuple becomes None, so that the others keep their indices.
      items[position] = kind == Kind::list || kind == Kind::tuple ? Graph::kNone : kNoNode;
      if (kind == Kind::dict) items[position ^ 1U] = kNoNode;
    }
    std::erase(items, kNoNode);
    transaction_.assign_items(graph_, container, items);
  }

  Document& document_;
  Graph& graph_;
  const Outline& outline_;
  Transaction& transaction_;
  std::map<NodeId, std::vector<std::uint32_t>> positions_;
  std::map<NodeId, std::unordered_set<std::string_view>> removed_names_;
};

}  // namespace

Focus focus_of(const Edits& edits) {
  Focus focus{.selectors = edits.keep, .root = edits.root};
  focus.selectors.insert(focus.selectors.end(), edits.drop.begin(), edits.drop.end());
  for (const auto& rule : edits.place) focus.selectors.push_back(rule.first);
  for (const auto& rule : edits.rename) focus.selectors.push_back(rule.first);
  for (const auto& rule : edits.cast_rules) focus.selectors.push_back(rule.first);
  return focus;
}

std::vector<bool> choose_removals(const Outline& outline, const Edits& edits) {
  std::vector<bool> removals(outline.size());
  if (!edits.keep.empty()) choose_unkept(outline, edits.keep, removals);
  for (const std::vector<EntryId>& tops : select_each(outline, edits.drop)) {
    for (const EntryId id : tops) removals[id] = true;
  }
  return removals;
}

void remove_entries(Document& document, const Outline& outline, std::vector<bool> removals,
                    Transaction& transaction) {
  Remover remover(document, outline, transaction);
  for (EntryId id = 0; id < outline.size(); ++id) {
    if (removals[id]) remover.remove(id, removals);
  }
  remover.finish();
}

}  // namespace ferry::detail
