#include "graph/outline_survey.h"

#include <optional>

#include "graph/path_walk.h"
#include "graph/selector_set.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

std::vector<std::string> selectors_and_root(const Focus& focus) {
  std::vector<std::string> all = focus.selectors;
  if (focus.root) all.push_back(*focus.root);
  return all;
}

class Surveyor final : public PathWalk {
 public:
  Surveyor(const Document& document, const Focus& focus, std::deque<std::string>& owned_text)
      : PathWalk(document, owned_text), focus_(focus), selectors_(selectors_and_root(focus)) {
    survey_.marks.resize(document.graph.size());
  }

  OutlineSurvey take(std::string_view name) && {
    survey_.paths = run(name);
    return std::move(survey_);
  }

 private:
  struct Visit {
    std::vector<NodeId> listed;  ///< These are the node and its attribute dicts, if it is expanded here.
    SelectorSet::State state;
    Selector::State root_state;
    unsigned own = 0;        ///< The node gets these marks.
    unsigned passed_up = 0;  ///< Its parent gets these too.
    bool is_selected_field = false;
  };

  void enter(const Entry& entry, Expansion expansion, std::span<const NodeId> inlined) override {
    if (depth_ == visits_.size()) visits_.emplace_back();
    Visit& visit = visits_[depth_];
    const Visit* parent = depth_ == 0 ? nullptr : &visits_[depth_ - 1];
    ++depth_;
    visit.listed.clear();
    if (expansion != Expansion::none) {
      visit.listed.assign(inlined.begin(), inlined.end());
      visit.listed.push_back(entry.node);
    }
    if (expansion == Expansion::with_state) survey_.marks[entry.node] |= OutlineSurvey::with_state;
    const bool leads = parent == nullptr || entry.file != kNoNode ||
                       is_in_focus(graph(), entry.node, focus_) ||
                       (entry.same_as != kNoEntry && survey_.opens(entry.node));
    visit.own = leads ? unsigned{OutlineSurvey::leads} : 0U;
    visit.passed_up = 0;
    if (selectors_.size() != 0) match(entry, parent, visit);
  }

  void match(const Entry& entry, const Visit* parent, Visit& visit) {
    visit.state = parent == nullptr ? selectors_.start() : selectors_.step(parent->state, entry.segment);
    const bool is_selected = selectors_.selects(visit.state);
    if (is_selected) visit.passed_up = OutlineSurvey::selects;
    // A field cannot be removed, so an edit removes its children instead.
    visit.is_selected_field =
        entry.slot == Entry::Slot::field && (is_selected || (parent != nullptr && parent->is_selected_field));
    if (visit.is_selected_field) visit.own |= OutlineSurvey::selects;
    if (!focus_.root) return;
    // A root may be named through the second path to a container. What it then needs lies under the first.
    const Selector& root = selectors_[selectors_.size() - 1];
    visit.root_state = parent == nullptr ? root.start() : root.step(parent->root_state, entry.segment);
    if (entry.same_as != kNoEntry && !visit.root_state.empty() && !root.selects(visit.root_state))
      survey_.can_fold = false;
  }

  void leave(EntryId /*id*/, EntryId /*end*/) override {
    const Visit& visit = visits_[--depth_];
    if (visit.own != 0) {
      for (const NodeId node : visit.listed) survey_.marks[node] |= static_cast<std::uint8_t>(visit.own);
    }
    if (depth_ > 0) visits_[depth_ - 1].own |= visit.own | visit.passed_up;
  }

  const Focus& focus_;
  SelectorSet selectors_;
  OutlineSurvey survey_;
  std::vector<Visit> visits_;  ///< Those from `depth_` on are kept for their memory.
  std::size_t depth_ = 0;
};

}  // namespace

OutlineSurvey survey_outline(const Document& document, const Focus& focus) {
  std::deque<std::string> owned_text;
  return Surveyor(document, focus, owned_text).take(document.name);
}

bool is_in_focus(const Graph& graph, NodeId node, const Focus& focus) {
  switch (graph.kind(node)) {
    case Kind::tensor:
    case Kind::storage: return true;
    case Kind::file:
      if (graph.file(node).root != kNoNode) return true;
      break;
    case Kind::object:
      if (as_device(graph, node)) return true;
      break;
    default: break;
  }
  return focus.wants && focus.wants(node);
}

}  // namespace ferry::detail
