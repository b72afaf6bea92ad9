// Turns a value into a document whose storages borrow its tensors' memory.
#pragma once

#include <string>
#include <unordered_map>

#include "graph/document.h"
#include "tensorferry/torch/value.h"

namespace ferry::detail {

struct Captured {
  Document document;
  std::unordered_map<NodeId, at::Tensor> tensors;
  /// These nodes only stand in for values that cannot be saved. Each has a description of its value.
  std::unordered_map<NodeId, std::string> unsaveable;
};

/// Errors call the document `subject`. A value that cannot be saved is no error yet, since an edit may drop
/// it.
[[nodiscard]] Captured capture(const Value& value, std::string subject);

/// Throws if the document still holds a value that cannot be saved. Otherwise it waits until the tensors'
/// devices have finished their pending work, since the I/O threads copy on streams of their own.
void prepare_to_read(const Captured& captured);

}  // namespace ferry::detail
