// This table holds what the file formats and the conversions need to know about each dtype.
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
  /// PyTorch's typed storage class. It is empty for the newer dtypes, which are saved in untyped storages.
  std::string_view storage_class{};
  std::string_view safetensors{};  ///< The dtype's name in safetensors, or empty if it has none.
  std::uint8_t per_byte = 1;       ///< How many elements of a quantized tensor share one byte.

  /// Returns the width of the words that a change of byte order reverses.
  [[nodiscard]] std::uint8_t word_size() const { return family == Family::complex ? size / 2 : size; }
};

[[nodiscard]] std::span<const DTypeFacts> all_dtypes();
[[nodiscard]] const DTypeFacts& facts(DType dtype);

/// Returns the dtype of a complex number's parts. Any other dtype is returned as it is.
[[nodiscard]] DType component_dtype(DType dtype);

/// Returns the dtype whose `column`, such as &DTypeFacts::storage_class, is `value`.
[[nodiscard]] std::optional<DType> find_dtype(std::string_view DTypeFacts::*column, std::string_view value);

/// Returns true for the name of a legacy tensor type, such as torch.cuda.FloatTensor.
[[nodiscard]] bool is_legacy_tensor_type(std::string_view module, std::string_view name);

/// Parses user input such as "bfloat16", "bf16" or "torch.half". Throws ErrorKind::argument.
[[nodiscard]] DType parse_dtype(std::string_view typed);

}  // namespace ferry::detail
