// These are the opcodes of pickle protocols 0 to 5, under the names that Python's pickletools prints.
#pragma once

#include <cstdint>

namespace ferry::detail {

// clang-format off
enum class Op : std::uint8_t {
  mark = '(', stop = '.', pop = '0', pop_mark = '1', dup = '2', proto = 0x80, frame = 0x95,
  none = 'N', newtrue = 0x88, newfalse = 0x89,
  int_text = 'I', long_text = 'L', binint = 'J', binint1 = 'K', binint2 = 'M', long1 = 0x8a, long4 = 0x8b,
  float_text = 'F', binfloat = 'G',
  string = 'S', binstring = 'T', short_binstring = 'U',
  unicode = 'V', binunicode = 'X', short_binunicode = 0x8c, binunicode8 = 0x8d,
  binbytes = 'B', short_binbytes = 'C', binbytes8 = 0x8e, bytearray8 = 0x96,
  next_buffer = 0x97, readonly_buffer = 0x98,
  tuple = 't', empty_tuple = ')', tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87,
  list = 'l', empty_list = ']', append = 'a', appends = 'e',
  dict = 'd', empty_dict = '}', setitem = 's', setitems = 'u',
  empty_set = 0x8f, additems = 0x90, frozenset = 0x91,
  get = 'g', binget = 'h', long_binget = 'j', put = 'p', binput = 'q', long_binput = 'r', memoize = 0x94,
  global = 'c', stack_global = 0x93, ext1 = 0x82, ext2 = 0x83, ext4 = 0x84,
  reduce = 'R', build = 'b', inst = 'i', obj = 'o', newobj = 0x81, newobj_ex = 0x92,
  persid = 'P', binpersid = 'Q',
};
// clang-format on

inline constexpr unsigned kHighestProtocol = 5;

}  // namespace ferry::detail
