#include "base/dtype_table.h"

#include <array>

#include "base/fail.h"

namespace ferry {
namespace detail {
namespace {

using F = Family;

constexpr auto kTable = std::to_array<DTypeFacts>({
    {DType::float64, "float64", 8, F::floating, "DoubleStorage", "F64"},
    {DType::float32, "float32", 4, F::floating, "FloatStorage", "F32"},
    {DType::float16, "float16", 2, F::floating, "HalfStorage", "F16"},
    {DType::bfloat16, "bfloat16", 2, F::floating, "BFloat16Storage", "BF16"},
    {DType::complex128, "complex128", 16, F::complex, "ComplexDoubleStorage"},
    {DType::complex64, "complex64", 8, F::complex, "ComplexFloatStorage", "C64"},
    {DType::complex32, "complex32", 4, F::complex},
    {DType::bcomplex32, "bcomplex32", 4, F::complex},
    {DType::int64, "int64", 8, F::integer, "LongStorage", "I64"},
    {DType::int32, "int32", 4, F::integer, "IntStorage", "I32"},
    {DType::int16, "int16", 2, F::integer, "ShortStorage", "I16"},
    {DType::int8, "int8", 1, F::integer, "CharStorage", "I8"},
    {DType::uint64, "uint64", 8, F::integer, "", "U64"},
    {DType::uint32, "uint32", 4, F::integer, "", "U32"},
    {DType::uint16, "uint16", 2, F::integer, "", "U16"},
    {DType::uint8, "uint8", 1, F::integer, "ByteStorage", "U8"},
    {DType::boolean, "bool", 1, F::boolean, "BoolStorage", "BOOL"},
    {DType::float8_e4m3fn, "float8_e4m3fn", 1, F::floating, "", "F8_E4M3"},
    {DType::float8_e4m3fnuz, "float8_e4m3fnuz", 1, F::floating, "", "F8_E4M3FNUZ"},
    {DType::float8_e5m2, "float8_e5m2", 1, F::floating, "", "F8_E5M2"},
    {DType::float8_e5m2fnuz, "float8_e5m2fnuz", 1, F::floating, "", "F8_E5M2FNUZ"},
    {DType::float8_e5m3fnu, "float8_e5m3fnu", 1, F::floating},
    {DType::float8_e8m0fnu, "float8_e8m0fnu", 1, F::floating, "", "F8_E8M0"},
    {DType::float4_e2m1fn_x2, "float4_e2m1fn_x2", 1, F::floating, "", "F4"},
    {DType::qint32, "qint32", 4, F::quantized, "QInt32Storage"},
    {DType::qint8, "qint8", 1, F::quantized, "QInt8Storage"},
    {DType::quint8, "quint8", 1, F::quantized, "QUInt8Storage"},
    {DType::quint4x2, "quint4x2", 1, F::quantized, "QUInt4x2Storage", "", 2},
    {DType::quint2x4, "quint2x4", 1, F::quantized, "QUInt2x4Storage", "", 4},
    {DType::bits16, "bits16", 2, F::opaque},
    {DType::bits8, "bits8", 1, F::opaque},
    {DType::bits4x2, "bits4x2", 1, F::opaque},
    {DType::bits2x4, "bits2x4", 1, F::opaque},
    {DType::bits1x8, "bits1x8", 1, F::opaque},
    {DType::int1, "int1", 1, F::opaque},
    {DType::int2, "int2", 1, F::opaque},
    {DType::int3, "int3", 1, F::opaque},
    {DType::int4, "int4", 1, F::opaque},
    {DType::int5, "int5", 1, F::opaque},
    {DType::int6, "int6", 1, F::opaque},
    {DType::int7, "int7", 1, F::opaque},
    {DType::uint1, "uint1", 1, F::opaque},
    {DType::uint2, "uint2", 1, F::opaque},
    {DType::uint3, "uint3", 1, F::opaque},
    {DType::uint4, "uint4", 1, F::opaque},
    {DType::uint5, "uint5", 1, F::opaque},
    {DType::uint6, "uint6", 1, F::opaque},
    {DType::uint7, "uint7", 1, F::opaque},
});

constexpr bool in_enum_order() {
  for (std::size_t i = 0; i < kTable.size(); ++i) {
    if (static_cast<std::size_t>(kTable.at(i).dtype) != i) return false;
  }
  return true;
}
static_assert(in_enum_order());

}  // namespace

std::span<const DTypeFacts> all_dtypes() { return kTable; }

const DTypeFacts& facts(DType dtype) { return kTable.at(static_cast<std::size_t>(dtype)); }

DType component_dtype(DType dtype) {
  switch (dtype) {
    case DType::complex128: return DType::float64;
    case DType::complex64: return DType::float32;
    case DType::complex32: return DType::float16;
    case DType::bcomplex32: return DType::bfloat16;
    default: return dtype;
  }
}

std::optional<DType> find_dtype(std::string_view DTypeFacts::*column, std::string_view value) {
  for (const DTypeFacts& row : kTable) {
    if (!value.empty() && row.*column == value) return row.dtype;
  }
  return std::nullopt;
}

bool is_legacy_tensor_type(std::string_view module, std::string_view name) {
  const bool is_sparse = module == "torch.sparse" || module == "torch.cuda.sparse";
  if ((!is_sparse && module != "torch" && module != "torch.cuda") || !name.ends_with("Tensor")) return false;
  const auto dtype =
      find_dtype(&DTypeFacts::storage_class, text("{}Storage", name.substr(0, name.size() - 6)));
  if (!dtype) return false;
  const Family family = facts(*dtype).family;
  return family == Family::floating || family == Family::integer || (family == Family::boolean && !is_sparse);
}

DType parse_dtype(std::string_view typed) {
  constexpr auto kOtherNames = std::to_array<std::pair<std::string_view, DType>>({{"double", DType::float64},
                                                                                  {"fp64", DType::float64},
                                                                                  {"f64", DType::float64},
                                                                                  {"float", DType::float32},
                                                                                  {"fp32", DType::float32},
                                                                                  {"f32", DType::float32},
                                                                                  {"half", DType::float16},
                                                                                  {"fp16", DType::float16},
                                                                                  {"f16", DType::float16},
                                                                                  {"bf16", DType::bfloat16}});
  const std::string lower = lowercase(typed);
  const std::string_view name = std::string_view(lower).substr(lower.starts_with("torch.") ? 6 : 0);
  if (const std::optional<DType> dtype = find_dtype(&DTypeFacts::name, name)) return *dtype;
  for (const auto& [other, dtype] : kOtherNames) {
    if (other == name) return dtype;
  }
  fail(ErrorKind::argument, text("'{}' is not a dtype.", escaped(typed)),
       "Write it as PyTorch does, such as float16 or bfloat16.");
}

}  // namespace detail

std::string_view to_string(DType dtype) { return detail::facts(dtype).name; }

std::size_t item_size(DType dtype) { return detail::facts(dtype).size; }

}  // namespace ferry
