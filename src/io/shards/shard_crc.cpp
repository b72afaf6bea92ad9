#include "io/shards/shard_crc.h"

#include <array>
#include <map>

#include "base/little_endian.h"
#include "kernels/crc32.h"

namespace ferry::detail {
namespace {

// As in a checksum, the highest bit of a polynomial is its constant.
constexpr std::uint32_t kPolynomialOne = 0x80000000;
constexpr std::uint32_t kCrcModulus = 0xEDB88320;

constexpr std::size_t kReportedTermSize = 20;

constexpr std::uint32_t polynomial_product(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1U) {
    if ((a & kPolynomialOne) != 0) product ^= b;
    b = (b >> 1U) ^ ((b & 1U) != 0 ? kCrcModulus : 0);
  }
  return product;
}

/// Returns the factor that moves a checksum past `size` bytes.
std::uint32_t power_for(std::uint64_t size) {
  static constexpr auto kDoublings = [] {
    std::array<std::uint32_t, 64> powers{kPolynomialOne >> 8U};
    for (std::size_t i = 1; i < powers.size(); ++i)
      powers[i] = polynomial_product(powers[i - 1], powers[i - 1]);
    return powers;
  }();
  std::uint32_t power = kPolynomialOne;
  for (std::size_t bit = 0; size != 0; size >>= 1U, ++bit) {
    if ((size & 1U) != 0) power = polynomial_product(power, kDoublings[bit]);
  }
  return power;
}

}  // namespace

void CrcTerm::add(std::uint64_t offset, std::span<const std::byte> piece) {
  const std::uint64_t end = offset + piece.size();
  if (sum_ != 0) {
    if (end - end_ != distance_) power_ = power_for(distance_ = end - end_);
    sum_ = polynomial_product(sum_, power_);
  }
  sum_ ^= crc32(0, piece);
  end_ = end;
}

std::uint32_t CrcTerm::within(std::uint64_t record_size) const {
  return polynomial_product(sum_, power_for(record_size - end_));
}

void report_term(std::string& report, CrcPass pass, std::uint32_t term, std::uint64_t size) {
  if (size == 0) return;
  for (const std::uint32_t field : {pass.record, pass.replica, term}) append_le<std::uint32_t>(report, field);
  append_le<std::uint64_t>(report, size);
}

void combine_terms(std::span<const std::string_view> reports,
                   const std::function<std::uint64_t(std::uint32_t record)>& size_of,
                   const std::function<void(CrcPass, std::optional<std::uint32_t>)>& done) {
  struct Sum {
    std::uint32_t crc = 0;
    std::uint64_t size = 0;
  };
  std::map<CrcPass, Sum> unfinished;
  for (std::string_view report : reports) {
    for (; report.size() >= kReportedTermSize; report.remove_prefix(kReportedTermSize)) {
      const CrcPass pass{load_le<std::uint32_t>(report.data()), load_le<std::uint32_t>(&report[4])};
      Sum& sum = unfinished[pass];
      sum.crc ^= load_le<std::uint32_t>(&report[8]);
      sum.size += load_le<std::uint64_t>(&report[12]);
      if (sum.size != size_of(pass.record)) continue;
      done(pass, sum.crc);
      unfinished.erase(pass);
    }
  }
  for (const auto& [pass, sum] : unfinished) done(pass, std::nullopt);
}

}  // namespace ferry::detail
