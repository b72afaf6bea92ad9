// Parses the JSON of a safetensors file, without building a DOM.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferry::detail {

struct SafetensorsHeader {
  struct Tensor {
    std::string name;
    std::string dtype{};
    std::vector<std::int64_t> shape{};
    std::vector<std::int64_t> offsets{};
    bool has_shape = false;
  };

  std::vector<Tensor> tensors;  ///< These are in the header's order.
  std::vector<std::pair<std::string, std::string>> metadata;
};

/// Records a tensor that is not stored because it is tied to `target`. `position` is its index among all the
/// keys.
struct Tie {
  std::string name;
  std::string target;
  std::uint64_t position = 0;
};

/// `file` is the name that error messages use.
[[nodiscard]] SafetensorsHeader parse_safetensors_header(std::string_view json, std::string_view file);

[[nodiscard]] std::vector<Tie> parse_ties(std::string_view json, std::string_view file);
[[nodiscard]] std::string ties_json(const std::vector<Tie>& ties);

/// Returns `utf8` as a quoted JSON string.
[[nodiscard]] std::string json_string(std::string_view utf8);

}  // namespace ferry::detail
