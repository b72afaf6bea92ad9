// Visits the paths that a selector names, and changes the values there without changing any other path.
//
// A pickle shares equal strings and tuples, and a program may hold one dict in two places. So a value is
// never changed itself, and each shared container on the way to it is copied first. The exceptions are a
// tensor, and an object that its own contents refer to, because a copy of those would not be the same thing.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "graph/outline.h"
#include "graph/selector.h"
#include "ops/transaction.h"

namespace ferry::detail {

class PathEditor {
 public:
  /// Describes a mutable object on the way to a change, which another path leads to as well.
  struct Sharing {
    NodeId node;
    std::string path;
    std::string other_path;
    bool was_copied;
  };

  /// `outline` has to list every path.
  PathEditor(Document& document, const Outline& outline, Transaction& transaction);

  /// Calls `visit` for each entry that the first `patterns` patterns of `selector` name as a whole, also by
  /// way of the second path to a container. The members below are for `visit` to call.
  void run(const Selector& selector, std::size_t patterns, const std::function<void(EntryId)>& visit);

  [[nodiscard]] std::string path() const { return path_to(frames_.size()); }
  /// Returns the program that the entry is or lies in, or null.
  [[nodiscard]] const Document* program() const;
  /// Puts `value` in the entry's place, and returns the node that holds it.
  NodeId replace(NodeId value);
  /// Returns the entry's node, or a copy in its place, whose own items and attributes may be changed.
  NodeId writable() { return make_writable(frames_.size()); }

  [[nodiscard]] const std::vector<Sharing>& sharings() const { return sharings_; }

 private:
  struct Frame {
    EntryId id;
    EntryId listed_at;  ///< The node's contents are listed under this entry.
    EntryId next_child;
    Selector::State state;
    NodeId node;
    bool is_shared = false;             ///< If true, other paths lead to the contents of `node` too.
    std::map<NodeId, NodeId> copies{};  ///< If `node` is a copy, these are the copies of its containers.
  };

  void enter(EntryId id, Selector::State state);
  NodeId make_writable(std::size_t depth);
  void copy_node(Frame& frame);
  void put(std::size_t level, NodeId value);
  [[nodiscard]] std::string path_to(std::size_t depth) const;

  Document& document_;
  Graph& graph_;
  const Outline& outline_;
  Transaction& transaction_;
  std::map<EntryId, EntryId> second_paths_;
  std::vector<bool> refers_to_itself_;
  std::vector<Frame> frames_;
  std::size_t writable_ = 0;  ///< This many of the frames may be changed.
  std::vector<Sharing> sharings_;
};

}  // namespace ferry::detail
