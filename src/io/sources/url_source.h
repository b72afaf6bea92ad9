// Reads a URL through the current UrlSystem.
#pragma once

#include <span>

#include "base/urls.h"
#include "io/source.h"

namespace ferry::detail {

[[nodiscard]] SourcePtr url_source(const std::filesystem::path& url);

/// Returns the system that opened the first URL among `inputs`, or null. It can open the files beside that.
[[nodiscard]] std::shared_ptr<UrlSystem> url_system_of(std::span<const SourcePtr> inputs);

}  // namespace ferry::detail
