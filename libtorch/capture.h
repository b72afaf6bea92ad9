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
};

/// Messages name `subject`. A tensor that is not dense is only described, and fails if `for_saving`.
[[nodiscard]] Captured capture(const Value& value, std::string subject, bool for_saving);

}  // namespace ferry::detail
