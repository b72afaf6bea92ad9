#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ferry {

// clang-format off
/// Names the type of a tensor's elements. Each enumerator is the PyTorch dtype of the same name, and
/// `boolean` is `torch.bool`. Later releases may add more.
enum class DType : std::uint8_t {
  float64, float32, float16, bfloat16,
  complex128, complex64, complex32, bcomplex32,
  int64, int32, int16, int8, uint64, uint32, uint16, uint8, boolean,
  float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e5m3fnu, float8_e8m0fnu,
  float4_e2m1fn_x2,
  qint32, qint8, quint8, quint4x2, quint2x4,
  bits16, bits8, bits4x2, bits2x4, bits1x8,
  int1, int2, int3, int4, int5, int6, int7, uint1, uint2, uint3, uint4, uint5, uint6, uint7,
};
// clang-format on

/// Returns PyTorch's name for `dtype`, without the `torch.` prefix.
[[nodiscard]] std::string_view to_string(DType dtype);

/// Returns the number of bytes per element, as `torch.dtype.itemsize` does.
[[nodiscard]] std::size_t item_size(DType dtype);

}  // namespace ferry
