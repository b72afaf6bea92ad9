// Plans the legacy file of one storage, which is what PyTorch embeds in a plain pickle.
#pragma once

#include <string_view>

#include "io/layout.h"
#include "tensorferry/dtype.h"

namespace ferry::detail {

/// `dtype` must have a storage class. `key` tells the storage from the others of its pickle.
[[nodiscard]] Layout plan_legacy_storage(const Blob& data, DType dtype, std::string_view device,
                                         std::int64_t key);

}  // namespace ferry::detail
