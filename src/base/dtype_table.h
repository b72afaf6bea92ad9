// What the file formats and the conversions need to know about each dtype.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tensorferry/dtype.h"

namespace ferry::detail {

enum class Family : std::uint8_t { floating, complex, integer, boolean, quantized, opaque };

struct DTypeFacts {
  DType dtype;
  std::string_view name;
  std::uint8_t size;
  Family family;
  std::string_view storage_class{};  ///< Empty for the newer dtypes, which are saved over untyped storages.
  std::string_view safetensors{};    ///< Empty if safetensors has no name for it.
  std::uint8_t per_byte = 1;         ///< Elements of a quantized tensor that share one byte.

  /// The width of the words that byte order applies to.
  [[nodiscard]] std::uint8_t word_size() const { return family == Family::complex ? size / 2 : size; }
};

[[nodiscard]] std::span<const DTypeFacts> all_dtypes();
[[nodiscard]] const DTypeFacts& facts(DType dtype);

/// The dtype whose `column`, such as &DTypeFacts::storage_class, is `value`.
[[nodiscard]] std::optional<DType> find_dtype(std::string_view DTypeFacts::*column, std::string_view value);

/// Reads what a person typed: "bfloat16", "bf16", "torch.half". Throws ErrorKind::argument.
[[nodiscard]] DType parse_dtype(std::string_view typed);

}  // namespace ferry::detail
