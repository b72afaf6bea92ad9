// The tree of paths over a document's graph: what `ls` prints and what selectors match.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "graph/document.h"
#include "graph/path.h"

namespace ferry::detail {

using EntryId = std::uint32_t;
inline constexpr EntryId kNoEntry = std::numeric_limits<EntryId>::max();

/// One path.
struct Entry {
  /// How the parent holds it, which decides what removing it means.
  enum class Slot : std::uint8_t {
    item,       ///< items(container)[position] of a list or tuple.
    member,     ///< The same of a set.
    key,        ///< The same of a dict, at an even position.
    value,      ///< The same of a dict, at an odd position.
    attribute,  ///< A value in the dict of an object's state.
    field,      ///< The root, or a field of the parent's Object or Tensor, such as `<args>`.
  };

  Segment segment{};
  NodeId node = kNoNode;
  EntryId parent = kNoEntry;
  EntryId end = 0;             ///< One past its last descendant.
  EntryId same_as = kNoEntry;  ///< The earlier entry under which this node's contents are listed, if any.
  NodeId container = kNoNode;
  std::uint32_t position = 0;
  Slot slot = Slot::field;
};

/// Entries are in depth-first file order, with the root at 0. A container that is reached twice is expanded
/// at its first path only. The outline does not follow later changes to the graph's containers.
class Outline {
 public:
  explicit Outline(const Document& document);

  [[nodiscard]] EntryId size() const { return static_cast<EntryId>(entries_.size()); }
  [[nodiscard]] const Entry& operator[](EntryId id) const { return entries_[id]; }
  [[nodiscard]] const Document& document() const { return *document_; }

  /// True for a tensor or a bare storage: the entries that are rows of an inventory.
  [[nodiscard]] bool is_tensor(EntryId id) const;
  [[nodiscard]] std::vector<EntryId> children(EntryId id) const;
  [[nodiscard]] std::string path(EntryId id) const;

 private:
  const Document* document_;
  std::vector<Entry> entries_;
  std::deque<std::string> spellings_;  ///< Owns the text of segments that the graph does not hold.
};

/// For each of `storages`, the paths of the tensors that need it.
[[nodiscard]] std::vector<std::vector<std::string>> paths_using(const Outline& outline,
                                                                std::span<const StorageId> storages);

}  // namespace ferry::detail
