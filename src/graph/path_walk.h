// Visits the paths of a document in depth-first file order, and enforces the limits on them. It does not
// recurse, and holds only the children of the containers that it is within.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "graph/children.h"

namespace ferry::detail {

class PathWalk {
 public:
  /// `owned_text` stores the text of segments that the graph does not hold.
  PathWalk(const Document& document, std::deque<std::string>& owned_text);
  PathWalk(const PathWalk&) = delete;
  PathWalk& operator=(const PathWalk&) = delete;
  virtual ~PathWalk() = default;

  /// Returns the number of entries. They get their ids in the order of their visits. Messages call the
  /// document `name`.
  EntryId run(std::string_view name);

 protected:
  enum class Expansion : std::uint8_t { none, with_attributes, with_state };

  /// Is asked about each item of a long sequence, and can keep it from being visited.
  [[nodiscard]] virtual bool visits_item(const Entry& /*item*/) { return true; }
  /// Is asked about a container that no earlier path has listed. The default lists all that it can.
  [[nodiscard]] virtual Expansion expansion_of(NodeId node);
  /// Each call of enter() is followed by those for the entry's descendants, and then by leave(). `inlined`
  /// are the dicts whose values become the entry's attributes.
  virtual void enter(const Entry& entry, Expansion expansion, std::span<const NodeId> inlined) = 0;
  virtual void leave(EntryId id, EntryId end) = 0;

  [[nodiscard]] const Graph& graph() const { return document_.graph; }

 private:
  struct Level {
    std::vector<Entry> children;
    std::size_t next = 0;
    EntryId id = 0;
    std::uint64_t path_bytes = 0;
  };

  void visit(Entry entry, std::uint64_t path_bytes);
  void look_through_files(Entry& entry, EntryId id);
  void check_limits(NodeId node, bool expands, std::uint64_t path_bytes);

  const Document& document_;
  std::string_view name_;
  ChildLister lister_;
  std::vector<EntryId> expanded_at_;
  std::vector<Level> levels_;  ///< Those from `depth_` on are kept for their memory.
  std::vector<Entry> sections_;
  std::size_t depth_ = 0;
  EntryId count_ = 0;
  std::uint64_t long_path_bytes_ = 0;
};

}  // namespace ferry::detail
