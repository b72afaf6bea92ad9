#include "ops/compare_values.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/dtype_table.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "io/filters.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kBlockElements = 1U << 18U;

/// Returns the dtype of a number's real part, or nothing if this dtype cannot be read as numbers.
std::optional<DType> component(DType dtype) {
  dtype = component_dtype(dtype);
  const Family family = facts(dtype).family;
  return is_castable(dtype) || family == Family::integer || family == Family::boolean ? std::optional(dtype)
                                                                                      : std::nullopt;
}

/// Reads a tensor's values one block at a time.
class Blocks {
 public:
  Blocks(const Document& document, const Tensor& tensor)
      : dtype_(tensor.dtype),
        part_(component(dtype_).value_or(dtype_)),
        is_complex_(part_ != dtype_),
        blob_(row_major_values(document, tensor).blob) {
    if (is_castable(part_)) widen_ = cast_filter(part_, DType::float64);
    locate({&blob_, 1});
  }

  void read(std::uint64_t first, std::uint64_t count) {
    bytes.resize(count * item_size(dtype_));
    read_range(blob_, first * item_size(dtype_), bytes);
    if (!is_castable(part_)) return;
    floats_.resize(bytes.size() / item_size(part_));
    if (widen_)
      return widen_->apply(bytes.data(), reinterpret_cast<std::byte*>(floats_.data()), floats_.size());
    std::memcpy(floats_.data(), bytes.data(), bytes.size());
  }

  /// Returns the real part of element `i` as a long double, which on x86-64 holds any int64 exactly.
  [[nodiscard]] long double real(std::size_t i) const {
    if (!floats_.empty()) return floats_[is_complex_ ? 2 * i : i];
    const std::size_t size = item_size(dtype_);
    std::uint64_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    if (!to_string(dtype_).starts_with("int")) return static_cast<long double>(bits);
    const std::size_t unused = 64 - 8 * size;
    return static_cast<long double>(static_cast<std::int64_t>(bits << unused) >> unused);
  }

  [[nodiscard]] long double imaginary(std::size_t i) const { return is_complex_ ? floats_[2 * i + 1] : 0; }
  [[nodiscard]] bool has_nan() const {
    return std::ranges::count_if(floats_, [](double value) { return std::isnan(value); }) > 0;
  }

  std::vector<std::byte> bytes;

 private:
  DType dtype_;
  DType part_;
  bool is_complex_;
  Blob blob_;
  FilterPtr widen_;
  std::vector<double> floats_;
};

long double magnitude(long double real, long double imaginary) {
  return imaginary == 0 ? std::abs(real) : std::hypot(real, imaginary);
}

void compare_numbers(const Blocks& a, const Blocks& b, std::size_t count, Tolerance tolerance,
                     ValueDifference& found) {
  for (std::size_t i = 0; i < count; ++i) {
    const long double ar = a.real(i);
    const long double ai = a.imaginary(i);
    const long double br = b.real(i);
    const long double bi = b.imaginary(i);
    if (ar == br && ai == bi) continue;
    const bool nan_a = std::isnan(ar) || std::isnan(ai);
    const bool nan_b = std::isnan(br) || std::isnan(bi);
    found.nans_a += nan_a ? 1 : 0;
    found.nans_b += nan_b ? 1 : 0;
    found.differing += nan_a != nan_b ? 1 : 0;
    if (nan_a || nan_b) continue;
    const long double distance = magnitude(ar == br ? 0 : ar - br, ai == bi ? 0 : ai - bi);
    const long double size = magnitude(br, bi);
    found.differing +=
        std::isinf(distance) || distance > tolerance.absolute + tolerance.relative * size ? 1 : 0;
    found.max_abs = std::max(found.max_abs, static_cast<double>(distance));
    found.max_rel =
        std::max(found.max_rel, static_cast<double>(std::isinf(distance) ? distance : distance / size));
  }
}

}  // namespace

void accumulate(ValueDifference& total, const ValueDifference& part) {
  total.elements += part.elements;
  total.differing += part.differing;
  total.nans_a += part.nans_a;
  total.nans_b += part.nans_b;
  total.by_bits = total.by_bits || part.by_bits;
  total.max_abs = std::max(total.max_abs, part.max_abs);
  total.max_rel = std::max(total.max_rel, part.max_rel);
}

std::optional<ValueDifference> compare_values(const Document& a, const Tensor& in_a, const Document& b,
                                              const Tensor& in_b, Tolerance tolerance,
                                              const std::function<void(std::uint64_t)>& advance) {
  if (!has_plain_values(in_a) && in_a.dtype == in_b.dtype && in_a.conjugate == in_b.conjugate &&
      in_a.negative == in_b.negative) {
    // Both tensors have the same conj and neg bits, so comparing their stored values gives the same answer.
    Tensor stored_a = in_a;
    Tensor stored_b = in_b;
    stored_a.conjugate = stored_a.negative = stored_b.conjugate = stored_b.negative = false;
    return compare_values(a, stored_a, b, stored_b, tolerance, advance);
  }
  ValueDifference found{.elements = element_count(in_a.shape),
                        .by_bits = !component(in_a.dtype) || !component(in_b.dtype)};
  if ((found.by_bits && in_a.dtype != in_b.dtype) || !has_plain_values(in_a) || !has_plain_values(in_b))
    return std::nullopt;
  if (found.elements == 0) return found;
  Blocks first(a, in_a);
  Blocks second(b, in_b);
  const std::size_t size = item_size(in_a.dtype);
  for (std::uint64_t done = 0; done < found.elements; done += kBlockElements) {
    const std::uint64_t count = std::min(kBlockElements, found.elements - done);
    first.read(done, count);
    second.read(done, count);
    advance(count * size);
    const bool same_bits = in_a.dtype == in_b.dtype &&
                           std::memcmp(first.bytes.data(), second.bytes.data(), first.bytes.size()) == 0;
    if (same_bits && !first.has_nan()) continue;
    if (!found.by_bits) compare_numbers(first, second, count, tolerance, found);
    for (std::size_t i = 0; found.by_bits && i < count; ++i)
      found.differing += std::memcmp(&first.bytes[i * size], &second.bytes[i * size], size) != 0 ? 1U : 0U;
  }
  return found;
}

}  // namespace ferry::detail
