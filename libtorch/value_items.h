// Lists the items of dicts, lists and tuples, with the path segments that name them.
#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "graph/path.h"

namespace ferry::detail {

struct ValueItem {
  c10::IValue key;  ///< For a list or a tuple, this is the position.
  c10::IValue value;

  /// The segment is valid for as long as the item lives.
  [[nodiscard]] Segment segment() const;
};

[[nodiscard]] std::vector<ValueItem> items_of(const c10::IValue& value);

[[nodiscard]] inline c10::impl::GenericDict new_dict() {
  return c10::impl::GenericDict(c10::AnyType::get(), c10::AnyType::get());
}

}  // namespace ferry::detail
