#include "kernels/summary.h"

#include "base/dtype_table.h"
#include "kernels/casts.h"
#include "kernels/summary_loops.h"

namespace ferry::detail {
namespace summaries {
namespace {

template <typename T>
struct PortableLoops {
  static void run(const std::byte* in, std::size_t count, Summary& summary) {
    add_numbers<T, 16>(in, count, summary);
  }
};

Loop fastest_loop(DType dtype) {
#if defined(__x86_64__)
  if (const Loop loop = x86_loop(dtype)) return loop;
#endif
  return choose<PortableLoops>(dtype);
}

/// Returns the value of a float with the sign bit `sign`, which is 0 if it has none.
double small_float(unsigned bits, unsigned sign, unsigned mantissa_bits, int bias) {
  const unsigned magnitude = bits & ~sign;
  const unsigned mantissa = magnitude & ((1U << mantissa_bits) - 1);
  const auto exponent = static_cast<int>(magnitude >> mantissa_bits);
  const double value = std::ldexp(exponent == 0 ? mantissa : mantissa | 1U << mantissa_bits,
                                  std::max(exponent, 1) - bias - static_cast<int>(mantissa_bits));
  return (bits & sign) != 0 ? -value : value;
}

double float8_value(DType dtype, unsigned bits) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  const unsigned magnitude = bits & 0x7FU;
  switch (dtype) {
    case DType::float8_e4m3fn: return magnitude == 0x7F ? kNan : small_float(bits, 0x80, 3, 7);
    case DType::float8_e4m3fnuz: return bits == 0x80 ? kNan : small_float(bits, 0x80, 3, 8);
    case DType::float8_e5m2fnuz: return bits == 0x80 ? kNan : small_float(bits, 0x80, 2, 16);
    case DType::float8_e5m3fnu: return bits == 0xFF ? kNan : small_float(bits, 0, 3, 15);
    case DType::float8_e8m0fnu: return bits == 0xFF ? kNan : std::ldexp(1.0, static_cast<int>(bits) - 127);
    default: break;
  }
  if (magnitude == 0x7C) return std::numeric_limits<double>::infinity();
  return magnitude > 0x7C ? kNan : small_float(bits, 0x80, 2, 15);
}

/// A byte has so few values that it is quickest to count each of them.
void add_byte_floats(DType dtype, std::span<const std::byte> bytes, Summary& summary) {
  // Separate tables keep a run of equal bytes from waiting on one counter.
  std::array<std::array<std::uint64_t, 256>, 4> counts{};
  for (std::size_t i = 0; i < bytes.size(); ++i)
    ++counts[i % counts.size()][std::to_integer<unsigned>(bytes[i])];
  for (unsigned bits = 0; bits < 256; ++bits) {
    const std::uint64_t times = counts[0][bits] + counts[1][bits] + counts[2][bits] + counts[3][bits];
    if (times == 0) continue;
    if (dtype != DType::float4_e2m1fn_x2) {
      summary.add(float8_value(dtype, bits), times);
      continue;
    }
    for (const unsigned half : {bits & 0xFU, bits >> 4U}) summary.add(small_float(half, 0x8, 1, 1), times);
  }
}

void add_any(DType dtype, std::span<const std::byte> bytes, Summary& summary, Loop (*loop_for)(DType),
             CastKernel (*cast_for)(DType, DType)) {
  dtype = component_dtype(dtype);
  const std::size_t count = bytes.size() / item_size(dtype);
  if (const Loop loop = loop_for(dtype)) return loop(bytes.data(), count, summary);
  if (facts(dtype).family != Family::floating) return;
  if (item_size(dtype) == 1) return add_byte_floats(dtype, bytes, summary);
  const CastKernel widen = cast_for(dtype, DType::float32);
  const Loop add_widened = loop_for(DType::float32);
  alignas(64) std::array<std::byte, kBlockElements * sizeof(float)> block;  // NOLINT(*-member-init)
  for (std::size_t start = 0; start < count; start += kBlockElements) {
    const std::size_t size = std::min(count - start, kBlockElements);
    widen(&bytes[start * sizeof(std::uint16_t)], block.data(), size);
    add_widened(block.data(), size, summary);
  }
}

}  // namespace
}  // namespace summaries

void Summary::add(double value, std::uint64_t times) {
  if (!std::isfinite(value)) {
    (std::isnan(value) ? nans : infinities) += times;
    return;
  }
  merge({static_cast<long double>(value) * static_cast<long double>(times), value, value, times});
}

void Summary::merge(const Summary& other) {
  sum += other.sum;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  finite += other.finite;
  nans += other.nans;
  infinities += other.infinities;
}

void summarize(DType dtype, std::span<const std::byte> bytes, Summary& summary) {
  summaries::add_any(dtype, bytes, summary, summaries::fastest_loop, fastest_cast);
}

void summarize_portably(DType dtype, std::span<const std::byte> bytes, Summary& summary) {
  summaries::add_any(dtype, bytes, summary, summaries::choose<summaries::PortableLoops>, portable_cast);
}

}  // namespace ferry::detail
