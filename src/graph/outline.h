// The outline is the tree of paths over a document's graph. `ls` prints these paths, and selectors match
// them.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/document.h"
#include "graph/path.h"

namespace ferry::detail {

using EntryId = std::uint32_t;
inline constexpr EntryId kNoEntry = std::numeric_limits<EntryId>::max();

/// An entry is one path in the outline.
struct Entry {
  /// Says how the parent holds the node, which decides what removing the entry does.
  enum class Slot : std::uint8_t {
    item,       ///< An item of a list or tuple, at items(container)[position].
    member,     ///< A member of a set.
    key,        ///< A key of a dict, at an even position.
    value,      ///< A value of a dict, at an odd position.
    attribute,  ///< A value in the dict of an object's state.
    field,      ///< The root, or a field of the parent's Object or Tensor, such as `<args>`.
  };

  Segment segment{};
  NodeId node = kNoNode;
  NodeId file = kNoNode;  ///< If the parent holds a file as bytes, this is that value and `node` is its root.
  EntryId parent = kNoEntry;
  EntryId end = 0;             ///< The id after that of the entry's last descendant.
  EntryId same_as = kNoEntry;  ///< The earlier entry under which this node's contents are listed, if any.
  NodeId container = kNoNode;
  std::uint32_t position = 0;
  Slot slot = Slot::field;

  /// Returns true for the attribute in which a state dict keeps the versions of its modules.
  [[nodiscard]] bool is_state_dict_metadata() const {
    return slot == Slot::attribute && segment.is_name("_metadata");
  }
};

/// Says what the user of an outline looks for, besides tensors, devices and nested files. A large outline
/// then leaves out the contents of the containers that hold none of that, and such items of long sequences.
/// So the plain data of a replay buffer takes no entries.
struct Focus {
  /// What these select is listed, with the siblings of it and of its ancestors.
  std::vector<std::string> selectors{};
  std::optional<std::string> root{};    ///< This path is about to become the root.
  std::function<bool(NodeId)> wants{};  ///< The nodes that this accepts are listed, with their children.
  EntryId complete_up_to = 100'000;     ///< An outline with no more paths than this lists them all.
};

/// Entries are in depth-first file order, with the root at 0. A container that is reached twice is expanded
/// at its first path only. The outline is not updated when the graph's containers change.
class Outline {
 public:
  explicit Outline(const Document& document);
  Outline(const Document& document, const Focus& focus);

  [[nodiscard]] EntryId size() const { return static_cast<EntryId>(entries_.size()); }
  [[nodiscard]] const Entry& operator[](EntryId id) const { return entries_[id]; }
  [[nodiscard]] const Document& document() const { return *document_; }

  /// Returns true for a tensor or a bare storage. These entries are the rows of an inventory.
  [[nodiscard]] bool is_tensor(EntryId id) const;
  [[nodiscard]] std::vector<EntryId> children(EntryId id) const;
  [[nodiscard]] std::string path(EntryId id) const;

 private:
  const Document* document_;
  std::vector<Entry> entries_;
  std::deque<std::string> owned_text_;  ///< The text of segments that the graph does not hold.
};

/// Throws ErrorKind::limit if an outline of the document would. Messages call the document `name`.
void check_paths(const Document& document, std::string_view name);

/// Returns, for each of `storages`, the paths of the tensors that use it.
[[nodiscard]] std::vector<std::vector<std::string>> paths_using(const Outline& outline,
                                                                std::span<const StorageId> storages);

}  // namespace ferry::detail
