// Warns of what a move of devices leaves to go wrong once its result is loaded.
#pragma once

#include <vector>

#include "graph/document.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

class MoveReview {
 public:
  /// Notes where things are before the edit.
  explicit MoveReview(const Document& document);

  /// Adds warnings to the report of that edit, and tells the document whether it sent anything to a GPU.
  void finish(Document& document, const Edits& edits, EditReport& report) const;

 private:
  NodeId first_new_;              ///< The nodes from this one on were made by the edit.
  std::vector<bool> was_on_cpu_;  ///< It has a flag for each storage.
};

}  // namespace ferry::detail
