// Writes shards and their index so that the checkpoint appears whole or not at all.
#pragma once

#include <filesystem>

#include "graph/document.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

/// `options` has a `max_shard_size`, whose comment says what `out` may be.
SaveReport save_shards(const Document& document, const std::filesystem::path& out,
                       const SaveOptions& options);

}  // namespace ferry::detail
