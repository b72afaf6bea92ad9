// Sums up the tensors and the other data below each path of a document. It needs no outline, so a replay
// buffer costs it no memory.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/path_walk.h"
#include "graph/selector_set.h"

namespace ferry::detail {

struct SubtreeSizes {
  std::size_t tensors = 0;
  std::uint64_t nbytes = 0;  ///< This counts each storage once.
  /// This counts strings, bytes and arrays by their length, and numbers by their width. A value that several
  /// paths hold counts at the first.
  std::uint64_t other_nbytes = 0;

  [[nodiscard]] std::uint64_t total() const { return nbytes + other_nbytes; }
};

/// Treats a numpy array as one value, and does not go into it.
class SizeWalk : public PathWalk {
 public:
  /// With no selectors, the root is selected.
  SizeWalk(const Document& document, std::span<const std::string> selectors,
           std::deque<std::string>& owned_text);

  /// Throws ErrorKind::no_match if a selector matches nothing and `must_match` is true.
  void walk(bool must_match);

 protected:
  struct Frame {
    Entry entry;
    EntryId id = 0;
    SubtreeSizes sizes{};
    bool is_selected = false;  ///< This is true at and below what a selector selects.
    bool is_top = false;       ///< This is true if it is selected and its parent is not.
    SelectorSet::State state{};
  };

  /// The calls for a frame's descendants come between these two. Its sizes are complete only at the second.
  virtual void begin(const Frame& frame) = 0;
  virtual void finish(const Frame& frame) = 0;

  /// Returns the path of the frame that is being begun or finished.
  [[nodiscard]] std::string path() const;

 private:
  Expansion expansion_of(NodeId node) final;
  void enter(const Entry& entry, Expansion expansion, std::span<const NodeId> inlined) final;
  void leave(EntryId id, EntryId end) final;
  void count_storage(StorageId storage);
  [[nodiscard]] std::uint64_t count_value(NodeId node);

  const Document& walked_;
  SelectorSet selectors_;
  std::vector<bool> has_matched_;
  std::vector<Frame> frames_;
  EntryId next_id_ = 0;
  std::vector<bool> is_counted_;
  std::vector<EntryId> last_use_;  ///< This has an item for each storage.
};

/// Returns the size of a document's safetensors metadata, and of its records that hold no values, such as
/// code.
[[nodiscard]] std::uint64_t side_data_size(const Document& document);

/// Returns a document that also has those, as the sections `<metadata>` and `<records>`, or nullopt if there
/// are none. It borrows from `document`, and serves only for listing.
[[nodiscard]] std::optional<Document> with_side_data(const Document& document);

}  // namespace ferry::detail
