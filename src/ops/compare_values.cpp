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

/// An element of any dtype. `remainder` holds what `real` cannot of a 64-bit integer, since a long double is
/// no wider than a double on Apple's processors.
struct Number {
  double real = 0;
  double remainder = 0;
  double imaginary = 0;

  bool operator==(const Number&) const = default;
};

template <typename Integer>
Number exactly(Integer value) {
  // Each of the two parts fits a double, and so does the error of their sum.
  const Integer low = value % 2048;
  const auto high = static_cast<double>(value - low);
  const double sum = high + static_cast<double>(low);
  return {.real = sum, .remainder = static_cast<double>(low) - (sum - high)};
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

  [[nodiscard]] Number number(std::size_t i) const {
    if (is_complex_) return {.real = floats_[2 * i], .imaginary = floats_[2 * i + 1]};
    if (!floats_.empty()) return {.real = floats_[i]};
    const std::size_t size = item_size(dtype_);
    std::uint64_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    if (!to_string(dtype_).starts_with("int")) return exactly(bits);
    const std::size_t unused = 64 - 8 * size;
    return exactly(static_cast<std::int64_t>(bits << unused) >> unused);
  }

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

double magnitude(double real, double imaginary) {
  return imaginary == 0 ? std::abs(real) : std::hypot(real, imaginary);
}

void compare_numbers(const Blocks& a, const Blocks& b, std::size_t count, Tolerance tolerance,
                     ValueDifference& found) {
  for (std::size_t i = 0; i < count; ++i) {
    const Number x = a.number(i);
    const Number y = b.number(i);
    if (x == y) continue;
    const bool nan_a = std::isnan(x.real) || std::isnan(x.imaginary);
    const bool nan_b = std::isnan(y.real) || std::isnan(y.imaginary);
    found.nans_a += nan_a ? 1 : 0;
    found.nans_b += nan_b ? 1 : 0;
    found.differing += nan_a != nan_b ? 1 : 0;
    if (nan_a || nan_b) continue;
    const double distance = magnitude((x.real == y.real ? 0 : x.real - y.real) + (x.remainder - y.remainder),
                                      x.imaginary == y.imaginary ? 0 : x.imaginary - y.imaginary);
    const double size = magnitude(y.real, y.imaginary);
    const bool is_close =
        std::isfinite(distance) && distance <= tolerance.absolute + tolerance.relative * size;
    found.differing += is_close ? 0 : 1;
    found.max_abs = std::max(found.max_abs, distance);
    found.max_rel = std::max(found.max_rel, std::isinf(distance) ? distance : distance / size);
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
