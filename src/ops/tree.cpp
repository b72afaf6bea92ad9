#include "ops/tree.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "graph/values.h"
#include "inventory/size_walk.h"
#include "io/buffer.h"
#include "ops/omegaconf.h"
#include "ops/value_summary.h"

namespace ferry::detail {
namespace {

/// Without a depth, the tree has about this many rows and at most this many levels.
constexpr std::size_t kDefaultRows = 100;
constexpr std::size_t kDefaultLevels = 12;

/// A container's children are shown until they have used up its room. Tensors and the items of lists tend to
/// be alike, so they use more of it. What the caller has named gets more room.
constexpr std::size_t kRoom = 60;
constexpr std::size_t kRoomIfNamed = 5000;
constexpr std::size_t kCostOfTensor = 5;
constexpr std::size_t kCostOfItem = 12;

/// Beyond that, a child is still shown if it has this size and a quarter of all the bytes before it.
constexpr std::uint64_t kLargeChild = 64 * kKiB;

/// A branch becomes a row only once it is known to be shown, since describing it is the expensive part.
struct Branch {
  Entry entry;
  std::size_t level = 0;
  std::string top_path{};  ///< This is set at level 0.
  SubtreeSizes sizes{};
  std::size_t children = 0;  ///< This includes those that have no branch.
  std::size_t end = 0;       ///< This is the position after its last descendant.
  bool is_open = true;
};

/// Returns true for what nearly every module and state dict has, and nobody is looking for.
bool is_clutter(const Graph& graph, const Entry& entry) {
  if (entry.is_state_dict_metadata()) return true;
  if (entry.slot != Entry::Slot::attribute || !entry.segment.text.starts_with('_')) return false;
  if (entry.same_as != kNoEntry && entry.segment.is_name("_parent") &&
      omegaconf_attribute(graph, entry.node, "_content") != kNoNode)
    return true;
  if (!graph.is_call(entry.node, "collections", "OrderedDict"))
    return entry.node == Graph::kNone ||
           (graph.kind(entry.node) > Kind::global && graph.kind(entry.node) <= Kind::dict &&
            graph.items(entry.node).empty());
  return graph.object(entry.node).pairs == kNoNode;
}

class BranchCollector final : public SizeWalk {
 public:
  BranchCollector(const Document& document, const TreeOptions& options, std::deque<std::string>& owned_text)
      : SizeWalk(document, options.selectors, owned_text),
        options_(options),
        levels_(options.depth.value_or(options.all ? SIZE_MAX : kDefaultLevels)) {}

  std::vector<Branch> take() && {
    walk(true);
    return std::move(branches_);
  }

 private:
  struct Open {
    std::size_t position;
    std::size_t room;
    std::uint64_t bytes_so_far = 0;
  };

  void begin(const Frame& frame) override {
    if (!frame.is_selected) return;
    if (open_.size() > levels_) return void(++too_deep_);
    const bool is_named = frame.is_top && !options_.selectors.empty();
    branches_.push_back({frame.entry, open_.size(), frame.is_top ? path() : std::string()});
    open_.push_back({branches_.size() - 1, is_named ? kRoomIfNamed : kRoom});
  }

  void finish(const Frame& frame) override {
    if (!frame.is_selected) return;
    const bool is_hidden = !options_.all && !frame.is_top && is_clutter(graph(), frame.entry);
    if (too_deep_ > 0) {
      if (--too_deep_ == 0 && !is_hidden) ++branches_[open_.back().position].children;
      return;
    }
    const std::size_t position = open_.back().position;
    open_.pop_back();
    branches_[position].sizes = frame.sizes;
    branches_[position].end = branches_.size();
    if (frame.is_top) return;
    if (!is_hidden) ++branches_[open_.back().position].children;
    if (is_hidden || !makes_room_for(frame, open_.back())) branches_.resize(position);
  }

  [[nodiscard]] bool makes_room_for(const Frame& child, Open& parent) const {
    const std::uint64_t size = child.sizes.total();
    const bool is_large =
        size >= kLargeChild && size >= std::exchange(parent.bytes_so_far, parent.bytes_so_far + size) / 4;
    const std::size_t cost = child.entry.segment.type == Segment::Type::index           ? kCostOfItem
                             : item_kind(graph(), child.entry.node) == ItemKind::tensor ? kCostOfTensor
                                                                                        : 1;
    // A section, such as the metadata, comes after any number of tensors.
    if (options_.all || is_large || child.entry.slot == Entry::Slot::field) return true;
    if (cost > parent.room) return false;
    parent.room -= cost;
    return true;
  }

  const TreeOptions& options_;
  std::size_t levels_;
  std::vector<Branch> branches_;
  std::vector<Open> open_;
  std::size_t too_deep_ = 0;  ///< This many open frames lie below the last level.
};

/// Finds the paths of some entries of a SizeWalk.
class PathFinder final : public SizeWalk {
 public:
  PathFinder(const Document& document, std::map<EntryId, std::string>& paths,
             std::deque<std::string>& owned_text)
      : SizeWalk(document, {}, owned_text), paths_(paths) {}

 private:
  void begin(const Frame& frame) override {
    if (const auto found = paths_.find(frame.id); found != paths_.end()) found->second = path();
  }
  void finish(const Frame& /*frame*/) override {}

  std::map<EntryId, std::string>& paths_;
};

std::vector<std::size_t> children_of(const std::vector<Branch>& branches, std::size_t first,
                                     std::size_t end) {
  std::vector<std::size_t> children;
  for (std::size_t child = first; child < end; child = branches[child].end) children.push_back(child);
  return children;
}

/// Closes the branches whose summary says it all. Without a depth it opens the others level by level while
/// the rows last, but always the one that holds most of the data outside tensors.
void choose_open_branches(const Document& document, const TreeOptions& options,
                          std::vector<Branch>& branches) {
  std::vector<std::size_t> shown = children_of(branches, 0, branches.size());
  std::uint64_t other_nbytes = 0;
  for (const std::size_t top : shown) other_nbytes += branches[top].sizes.other_nbytes;
  for (std::size_t next = 0; next < shown.size(); ++next) {
    Branch& branch = branches[shown[next]];
    const std::vector<std::size_t> children = children_of(branches, shown[next] + 1, branch.end);
    const bool is_named = branch.level == 0 && !options.selectors.empty();
    const bool is_large =
        branch.sizes.other_nbytes >= kLargeChild && branch.sizes.other_nbytes > other_nbytes / 2;
    if (branch.children > 0 && spelled_in_full(document, branch.entry.node)) {
      branch.children = 0;
      branch.is_open = false;
    } else if (!is_named && is_plain_sequence(document.graph, branch.entry.node)) {
      branch.is_open = false;
    } else {
      branch.is_open =
          options.depth || branch.level == 0 || is_large || shown.size() + children.size() <= kDefaultRows;
    }
    if (branch.is_open) shown.insert(shown.end(), children.begin(), children.end());
  }
}

TreeRow row_for(const Document& document, const Branch& branch, const std::string& parent_path) {
  const Graph& graph = document.graph;
  const NodeId node = branch.entry.node;
  TreeRow row{.path = branch.top_path,
              .key = branch.top_path,
              .level = branch.level,
              .kind = item_kind(graph, node),
              .type_name = type_name(graph, node),
              .summary = value_summary(document, node),
              .value = plain_value(document, node),
              .tensors = branch.sizes.tensors,
              .nbytes = branch.sizes.nbytes,
              .other_nbytes = branch.sizes.other_nbytes,
              .omitted = branch.children};
  if (branch.level > 0) {
    append_segment(row.key, branch.entry.segment);
    row.path = parent_path == kRootPath ? row.key : text("{}/{}", parent_path, row.key);
  }
  if (branch.entry.file != kNoNode) {
    const Document& file = *document.nested[graph.file(branch.entry.file).index].opened;
    row.summary += text(", as the bytes of a {} file", to_string(file.format));
  }
  return row;
}

}  // namespace

Tree make_tree(const Document& document, const TreeOptions& options) {
  const std::optional<Document> extended = with_side_data(document);
  const Document& listed_document = extended ? *extended : document;
  std::deque<std::string> owned_text;
  std::vector<Branch> branches = BranchCollector(listed_document, options, owned_text).take();
  if (!options.all) choose_open_branches(listed_document, options, branches);

  Tree tree{document.name, std::string(to_string(document.format)), {}, unexamined_parts(document)};
  std::vector<std::size_t> ancestors;
  std::vector<std::pair<std::size_t, EntryId>> repeats;
  std::map<EntryId, std::string> first_paths;
  for (std::size_t i = 0; i < branches.size(); i = branches[i].is_open ? i + 1 : branches[i].end) {
    const Entry& entry = branches[i].entry;
    ancestors.resize(branches[i].level);
    if (!ancestors.empty()) --tree.rows[ancestors.back()].omitted;
    TreeRow row =
        row_for(listed_document, branches[i], ancestors.empty() ? "" : tree.rows[ancestors.back()].path);
    ancestors.push_back(tree.rows.size());
    tree.rows.push_back(std::move(row));
    if (entry.same_as == kNoEntry || (!options.all && spelled_in_full(listed_document, entry.node))) continue;
    repeats.emplace_back(ancestors.back(), entry.same_as);
    first_paths.try_emplace(entry.same_as);
  }
  if (!repeats.empty()) PathFinder(listed_document, first_paths, owned_text).walk(false);
  for (const auto& [row, first] : repeats) tree.rows[row].same_as = first_paths[first];
  return tree;
}

}  // namespace ferry::detail
