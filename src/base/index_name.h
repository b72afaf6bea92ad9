// The name of the file that lists the shards of a Hugging Face checkpoint.
#pragma once

#include <filesystem>
#include <string_view>

namespace ferry::detail {

inline constexpr std::string_view kIndexSuffix = ".index.json";

[[nodiscard]] inline bool names_an_index(const std::filesystem::path& path) {
  return path.string().ends_with(kIndexSuffix);
}

}  // namespace ferry::detail
