#include "io/filters.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "kernels/casts.h"

namespace ferry::detail {
namespace {

class KernelFilter final : public Filter {
 public:
  KernelFilter(std::size_t in_unit, std::size_t out_unit, CastKernel kernel)
      : Filter(in_unit, out_unit), kernel_(kernel) {}

  void apply(const std::byte* in, std::byte* out, std::size_t count) const override {
    kernel_(in, out, count);
  }

 private:
  CastKernel kernel_;
};

/// Returns a filter whose unit has one word for each function in `Changes`. Each function changes its word.
template <typename Word, Word (*... Changes)(Word)>
FilterPtr word_filter() {
  constexpr std::size_t unit = sizeof(Word) * sizeof...(Changes);
  return std::make_shared<KernelFilter>(unit, unit,
                                        [](const std::byte* in, std::byte* out, std::size_t count) {
                                          for (std::size_t i = 0; i < count; ++i) {
                                            std::array<Word, sizeof...(Changes)> words{};
                                            std::memcpy(words.data(), in + i * unit, unit);
                                            auto word = words.begin();
                                            ((*word = Changes(*word), ++word), ...);
                                            std::memcpy(out + i * unit, words.data(), unit);
                                          }
                                        });
}

std::uint16_t swapped(std::uint16_t word) { return __builtin_bswap16(word); }
std::uint32_t swapped(std::uint32_t word) { return __builtin_bswap32(word); }
std::uint64_t swapped(std::uint64_t word) { return __builtin_bswap64(word); }

template <typename Word>
Word same(Word word) {
  return word;
}

template <typename Word>
Word flip_sign(Word word) {
  return static_cast<Word>(word ^ (Word{1} << (8 * sizeof(Word) - 1)));
}

template <typename Word>
Word negate(Word word) {
  return static_cast<Word>(Word{0} - word);
}

template <typename Word>
FilterPtr sign_filter(Family family, bool conjugate, bool negative) {
  if (family == Family::complex && conjugate) {
    return negative ? word_filter<Word, flip_sign<Word>, same<Word>>()
                    : word_filter<Word, same<Word>, flip_sign<Word>>();
  }
  if (!negative) return nullptr;
  if (family == Family::integer) return word_filter<Word, negate<Word>>();
  // PyTorch cannot negate the 8-bit floats, some of which have no sign or no negative zero.
  const bool has_sign_bit = family == Family::complex || (family == Family::floating && sizeof(Word) > 1);
  return has_sign_bit ? word_filter<Word, flip_sign<Word>>() : nullptr;
}

class Chain final : public Filter {
 public:
  /// Between the two filters, one unit of the chain takes `middle` bytes, a multiple of both filters' units.
  Chain(FilterPtr first, FilterPtr second, std::size_t middle)
      : Filter(middle / first->out_unit() * first->in_unit(),
               middle / second->in_unit() * second->out_unit()),
        first_(std::move(first)),
        second_(std::move(second)),
        middle_(middle) {}

  void apply(const std::byte* in, std::byte* out, std::size_t count) const override {
    std::array<std::byte, 8192> between;  // NOLINT(*-member-init): written before it is read.
    const std::size_t batch = between.size() / middle_;
    for (std::size_t done = 0; done < count; done += batch) {
      const std::size_t size = std::min(batch, count - done) * middle_;
      first_->apply(in + done * in_unit(), between.data(), size / first_->out_unit());
      second_->apply(between.data(), out + done * out_unit(), size / second_->in_unit());
    }
  }

 private:
  FilterPtr first_;
  FilterPtr second_;
  std::size_t middle_;
};

}  // namespace

FilterPtr byte_swap_filter(std::size_t width) {
  switch (width) {
    case 2: return word_filter<std::uint16_t, swapped>();
    case 4: return word_filter<std::uint32_t, swapped>();
    case 8: return word_filter<std::uint64_t, swapped>();
    default: return nullptr;
  }
}

bool is_castable(DType dtype) {
  return dtype == DType::float64 || dtype == DType::float32 || dtype == DType::float16 ||
         dtype == DType::bfloat16;
}

FilterPtr cast_filter(DType from, DType to) {
  if (!is_castable(from) || !is_castable(to)) {
    fail(ErrorKind::unsupported, text("cannot cast {} to {}.", to_string(from), to_string(to)),
         "Casts are between float64, float32, float16 and bfloat16.");
  }
  if (from == to) return nullptr;
  return std::make_shared<KernelFilter>(item_size(from), item_size(to), fastest_cast(from, to));
}

FilterPtr resolve_sign_filter(DType dtype, bool conjugate, bool negative) {
  const DTypeFacts& type = facts(dtype);
  switch (type.word_size()) {
    case 1: return sign_filter<std::uint8_t>(type.family, conjugate, negative);
    case 2: return sign_filter<std::uint16_t>(type.family, conjugate, negative);
    case 4: return sign_filter<std::uint32_t>(type.family, conjugate, negative);
    default: return sign_filter<std::uint64_t>(type.family, conjugate, negative);
  }
}

FilterPtr chain(FilterPtr first, FilterPtr second) {
  if (!first) return second;
  if (!second) return first;
  const std::size_t middle = std::max(first->out_unit(), second->in_unit());
  return std::make_shared<Chain>(std::move(first), std::move(second), middle);
}

}  // namespace ferry::detail
