#include "graph/outline.h"

#include <unordered_map>

#include "graph/outline_survey.h"
#include "graph/path_walk.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

class EntryCollector : public PathWalk {
 public:
  EntryCollector(const Document& document, std::deque<std::string>& owned_text, std::vector<Entry>& entries)
      : PathWalk(document, owned_text), entries_(entries) {}

 protected:
  [[nodiscard]] const Entry& entry_at(EntryId id) const { return entries_[id]; }

 private:
  void enter(const Entry& entry, Expansion /*expansion*/, std::span<const NodeId> /*inlined*/) override {
    entries_.push_back(entry);
  }
  void leave(EntryId id, EntryId end) override { entries_[id].end = end; }

  std::vector<Entry>& entries_;
};

/// Goes only where a survey has found something.
class FocusedCollector final : public EntryCollector {
 public:
  FocusedCollector(const Document& document, std::deque<std::string>& owned_text, std::vector<Entry>& entries,
                   const Focus& focus, const OutlineSurvey& survey)
      : EntryCollector(document, owned_text, entries), focus_(focus), survey_(survey) {}

 private:
  bool visits_item(const Entry& item) override {
    // An edit may remove all the children of a field, or all but those that are selected.
    const Entry& parent = entry_at(item.parent);
    return (survey_.marks[parent.node] & OutlineSurvey::selects) != 0 ||
           (parent.slot == Entry::Slot::field && item.parent != 0) || survey_.opens(item.node) ||
           is_in_focus(graph(), item.node, focus_);
  }

  Expansion expansion_of(NodeId node) override {
    if (!survey_.opens(node)) return Expansion::none;
    return (survey_.marks[node] & OutlineSurvey::with_state) != 0 ? Expansion::with_state
                                                                  : Expansion::with_attributes;
  }

  const Focus& focus_;
  const OutlineSurvey& survey_;
};

class PathChecker final : public PathWalk {
 public:
  using PathWalk::PathWalk;

 private:
  void enter(const Entry& /*entry*/, Expansion /*expansion*/, std::span<const NodeId> /*inlined*/) override {}
  void leave(EntryId /*id*/, EntryId /*end*/) override {}
};

}  // namespace

Outline::Outline(const Document& document) : document_(&document) {
  EntryCollector(document, owned_text_, entries_).run(document.name);
}

Outline::Outline(const Document& document, const Focus& focus) : document_(&document) {
  const OutlineSurvey survey = survey_outline(document, focus);
  if (survey.can_fold && survey.paths > focus.complete_up_to) {
    FocusedCollector(document, owned_text_, entries_, focus, survey).run(document.name);
  } else {
    entries_.reserve(survey.paths);
    EntryCollector(document, owned_text_, entries_).run(document.name);
  }
}

void check_paths(const Document& document, std::string_view name) {
  std::deque<std::string> owned_text;
  PathChecker(document, owned_text).run(name);
}

bool Outline::is_tensor(EntryId id) const {
  const Kind kind = document_->graph.kind(entries_[id].node);
  return kind == Kind::tensor || kind == Kind::storage;
}

std::vector<EntryId> Outline::children(EntryId id) const {
  std::vector<EntryId> found;
  for (EntryId child = id + 1; child < entries_[id].end; child = entries_[child].end) found.push_back(child);
  return found;
}

std::string Outline::path(EntryId id) const {
  std::vector<const Segment*> upwards;
  for (; id != 0; id = entries_[id].parent) upwards.push_back(&entries_[id].segment);
  return path_text(upwards);
}

std::vector<std::vector<std::string>> paths_using(const Outline& outline,
                                                  std::span<const StorageId> storages) {
  std::vector<std::vector<std::string>> paths(storages.size());
  std::unordered_map<StorageId, std::size_t> positions;
  for (std::size_t i = 0; i < storages.size(); ++i) positions.emplace(storages[i], i);
  const Document& document = outline.document();
  for (EntryId id = 0; id < outline.size(); ++id) {
    for (StorageId storage : storages_of(document.graph, outline[id].node)) {
      for (; storage != kNoStorage; storage = document.storages[storage].gathered_from) {
        const auto found = positions.find(storage);
        if (found != positions.end()) paths[found->second].push_back(outline.path(id));
      }
    }
  }
  return paths;
}

}  // namespace ferry::detail
