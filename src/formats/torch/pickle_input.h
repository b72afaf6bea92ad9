// Reads what plain pickle.dump or joblib.dump writes for objects that hold tensors.
#pragma once

#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

[[nodiscard]] bool looks_like_pickle(std::string_view head);
void read_plain_pickle(const SourcePtr& source, Document& document);

}  // namespace ferry::detail
