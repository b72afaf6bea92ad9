// Joins the checkpoints of an archive or a folder into one document, as dicts that mirror their paths.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

class Collection {
 public:
  explicit Collection(Document& document);

  /// Adds `member`, which read_within() has returned, under a path with `/` between its folders.
  /// Returns `member`, or null if it is a program, which the document has taken over.
  std::shared_ptr<const Document> add(std::string_view path, Document member);

  /// Puts the keys of `member` directly into the dict of `folder`, if it is a dict, and otherwise calls
  /// add().
  void add_keys(std::string_view folder, std::string_view name, Document member);

 private:
  [[nodiscard]] NodeId dict_of(std::string_view folder);
  void put(NodeId dict, std::string_view key, NodeId value);
  void take_notes(std::string_view path, const Document& member);

  Document& document_;
  Graph& graph_;
  std::map<std::pair<NodeId, std::string>, NodeId> folders_;
  std::set<std::pair<NodeId, std::string>> keys_;
};

}  // namespace ferry::detail
