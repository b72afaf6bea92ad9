#include "codec/pickle_limits.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/fail.h"
#include "codec/joblib.h"
#include "codec/pickle_opcodes.h"

namespace ferry::detail {
namespace {

/// No real pickler's calls copy more than this per byte of the pickle.
constexpr std::uint64_t kCopiesPerByte = 8;
constexpr std::uint64_t kFreeCopies = 1U << 16U;

/// A pickle is scanned once it has used this much.
constexpr std::uint64_t kManyOpcodes = 1U << 20U;
constexpr std::uint64_t kManyHeldBytes = 64U << 20U;

constexpr std::string_view kUncompressedHasRoom =
    "If you trust it, unpack it with gunzip, or with unzip and `zip -0 -r`. An uncompressed file has more "
    "room.";

/// Says what follows an opcode.
struct Operand {
  enum class Form : std::uint8_t { unknown, fixed, lines, text, bytes, stop };
  Form form = Form::unknown;
  std::uint8_t size = 0;  ///< This is the number of bytes or of lines, or the width of a length.
};

constexpr std::array<Operand, 256> kOperands = [] {
  using Form = Operand::Form;
  std::array<Operand, 256> table{};
  const auto set = [&table](Form form, std::uint8_t size, std::initializer_list<Op> ops) {
    for (const Op op : ops) table.at(static_cast<std::size_t>(op)) = {form, size};
  };
  set(Form::fixed, 0, {Op::mark,       Op::pop,         Op::pop_mark,
                       Op::dup,        Op::none,        Op::newtrue,
                       Op::newfalse,   Op::next_buffer, Op::readonly_buffer,
                       Op::tuple,      Op::empty_tuple, Op::tuple1,
                       Op::tuple2,     Op::tuple3,      Op::list,
                       Op::empty_list, Op::append,      Op::appends,
                       Op::dict,       Op::empty_dict,  Op::setitem,
                       Op::setitems,   Op::empty_set,   Op::additems,
                       Op::frozenset,  Op::memoize,     Op::stack_global,
                       Op::reduce,     Op::build,       Op::obj,
                       Op::newobj,     Op::newobj_ex,   Op::binpersid});
  set(Form::fixed, 1, {Op::proto, Op::binint1, Op::binget, Op::binput, Op::ext1});
  set(Form::fixed, 2, {Op::binint2, Op::ext2});
  set(Form::fixed, 4, {Op::binint, Op::long_binget, Op::long_binput, Op::ext4});
  set(Form::fixed, 8, {Op::frame, Op::binfloat});
  set(Form::lines, 1,
      {Op::int_text, Op::long_text, Op::float_text, Op::string, Op::unicode, Op::get, Op::put, Op::persid});
  set(Form::lines, 2, {Op::global, Op::inst});
  set(Form::text, 1, {Op::long1, Op::short_binstring, Op::short_binunicode});
  set(Form::text, 4, {Op::long4, Op::binstring, Op::binunicode});
  set(Form::text, 8, {Op::binunicode8});
  set(Form::bytes, 1, {Op::short_binbytes});
  set(Form::bytes, 4, {Op::binbytes});
  set(Form::bytes, 8, {Op::binbytes8, Op::bytearray8});
  set(Form::stop, 0, {Op::stop});
  return table;
}();

/// Holds the size of each opcode together with its operand, or 0 if that varies.
constexpr std::array<std::uint8_t, 256> kFixedSizes = [] {
  std::array<std::uint8_t, 256> sizes{};
  for (std::size_t op = 0; op < sizes.size(); ++op) {
    if (kOperands.at(op).form == Operand::Form::fixed)
      sizes.at(op) = static_cast<std::uint8_t>(kOperands.at(op).size + 1);
  }
  return sizes;
}();

/// Skips the buffered opcodes whose size is fixed, and returns their number.
std::uint64_t skip_fixed_opcodes(Cursor& cursor) {
  const std::string_view window = cursor.buffered().substr(0, kManyOpcodes);
  const auto* const bytes = reinterpret_cast<const std::uint8_t*>(window.data());
  const std::uint8_t* const sizes = kFixedSizes.data();
  const std::size_t end = window.size() - std::min(window.size(), sizeof(std::uint64_t));
  std::size_t at = 0;
  std::size_t operand_bytes = 0;
  while (at < end) {
    // In this loop no address depends on the byte before, so the processor reads ahead.
    while (at < end && sizes[bytes[at]] == 1) ++at;
    if (at == end || sizes[bytes[at]] == 0) break;
    operand_bytes += sizes[bytes[at]] - 1U;
    at += sizes[bytes[at]];
  }
  cursor.skip(at);
  return at - operand_bytes;
}

}  // namespace

PickleLimits PickleLimits::if_compressed_to(std::uint64_t size) {
  if (size == 0) return {};
  return {std::min(kMaxOpcodes, kMaxPickleSteps + kOpcodesPerCompressedByte * size),
          kMaxPickleBytes + kHeldBytesPerCompressedByte * size};
}

void PickleLimits::check_opcodes(std::uint64_t count, std::string_view file) const {
  if (count <= opcodes) return;
  if (opcodes >= kMaxOpcodes)
    fail_limit(file, text("its pickle has more than {}", counted(opcodes, "opcode")));
  fail(ErrorKind::limit,
       text("{} is beyond a limit: its pickle has more than {}, which is too many for its compressed size.",
            file, counted(opcodes, "opcode")),
       kUncompressedHasRoom);
}

void PickleLimits::check_held_bytes(std::uint64_t count, std::string_view file) const {
  if (count <= held_bytes) return;
  fail(ErrorKind::limit,
       text("{} is beyond a limit: its pickle is larger than {}, which is too much for its compressed size.",
            file, human_size(held_bytes)),
       kUncompressedHasRoom);
}

std::uint64_t scan_pickle(Cursor& cursor, const PickleLimits& limits) {
  using Form = Operand::Form;
  std::uint64_t opcodes = 0;
  for (std::uint64_t held = 0;; limits.check_held_bytes(held, cursor.file())) {
    opcodes += skip_fixed_opcodes(cursor) + 1;
    limits.check_opcodes(opcodes, cursor.file());
    const auto op = static_cast<std::uint8_t>(cursor.take(1).front());
    const auto [form, size] = kOperands.at(op);
    if (form == Form::stop) return opcodes;
    if (form == Form::unknown) {
      fail_damaged(cursor.file(),
                   text("its pickle has the unknown opcode 0x{:02x} (near byte {})", op, cursor.position()));
    }
    if (form == Form::fixed) {
      cursor.skip(size);
    } else if (form == Form::lines) {
      for (unsigned i = 0; i < size; ++i) {
        const std::string_view line = cursor.take_line(kMaxPickleBytes);
        if (line == kJoblibWrapper) return opcodes;
        held += line.size();
      }
    } else {
      std::uint64_t length = 0;
      std::memcpy(&length, cursor.take(size).data(), size);
      if (length == kJoblibWrapper.size() && cursor.peek(length) == kJoblibWrapper) return opcodes;
      cursor.skip(length);
      if (form == Form::text || length < kLargeBytes) held += length;
    }
  }
}

PickleBudget::PickleBudget(const Cursor& cursor, const PickleLimits& limits)
    : cursor_(cursor),
      limits_(limits),
      start_(cursor.position()),
      // A scan would download a remote pickle twice.
      needs_scan_(cursor.remaining() > std::min(limits.opcodes, limits.held_bytes) &&
                  cursor.source().access() != Source::Access::bulk) {}

void PickleBudget::review(std::uint64_t values) {
  limits_.check_opcodes(opcodes_, cursor_.file());
  if (values > kMaxValues)
    fail_limit(cursor_.file(), text("it has more than {}", counted(kMaxValues, "value")));
  if (opcodes_ > kManyOpcodes) scan_once();
  next_review_ = std::min(opcodes_ + kManyOpcodes, limits_.opcodes);
}

void PickleBudget::hold(std::uint64_t bytes) {
  if (bytes > kMaxStringBytes)
    fail_limit(cursor_.file(),
               text("its pickle has a string of {} or more", human_size(kMaxStringBytes + 1)));
  limits_.check_held_bytes(held_bytes_ += bytes, cursor_.file());
  if (held_bytes_ > kManyHeldBytes) scan_once();
}

void PickleBudget::copy(std::uint64_t bytes) {
  const std::uint64_t allowed = kCopiesPerByte * (cursor_.position() - start_ - unread_bytes_) + kFreeCopies;
  if ((copied_bytes_ += bytes) > allowed || copied_bytes_ / 2 > limits_.held_bytes)
    fail_limit(cursor_.file(), "its pickle copies its own values over and over");
}

void PickleBudget::scan_once() {
  if (!std::exchange(needs_scan_, false)) return;
  Cursor again(cursor_.source(), cursor_.file());
  again.skip(start_);
  scan_pickle(again, limits_);
}

}  // namespace ferry::detail
