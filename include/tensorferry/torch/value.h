#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "tensorferry/error.h"

namespace ferry {

/// Holds a loaded checkpoint or a part of one, which you browse by the paths that `ferry ls` prints. It wraps
/// a c10::IValue, so copies of a dict, a list or a tensor share their contents. A Python object is loaded as
/// a dict of its attributes. An accessor for the wrong type throws ErrorKind::mismatch.
///
///     ferry::Value checkpoint = ferry::load("model.ckpt", {.map = "cpu"});
///     at::Tensor weight = checkpoint["state_dict/encoder.0.weight"].tensor();
class Value {
 public:
  /// Makes a None.
  Value() = default;

  /// Wraps a tensor, a number, a string, or anything else that a c10::IValue holds.
  template <typename T, typename = std::enable_if_t<std::is_constructible_v<c10::IValue, T>>>
  Value(T value) : value_(std::move(value)) {}  // NOLINT(google-explicit-constructor,performance-*)

  /// Makes a dict from pairs of a key and a value.
  [[nodiscard]] static Value dict(std::initializer_list<std::pair<std::string, Value>> items = {});
  /// Makes a list of these values.
  [[nodiscard]] static Value list(const std::vector<Value>& items = {});

  /// Returns the value at `path`. Throws ErrorKind::no_match, with the nearest paths, if there is none.
  [[nodiscard]] Value operator[](std::string_view path) const;
  /// Returns true if there is a value at `path`.
  [[nodiscard]] bool contains(std::string_view path) const;

  /// Replaces the value at `path`, or adds the path's last key to the dict that the rest of the path names.
  void set(std::string_view path, const Value& value);
  /// Removes the value at `path`, if there is one. An item of a list is replaced with None.
  void erase(std::string_view path);

  /// Returns the paths of a dict's or a list's items, relative to it. Any other value has none.
  [[nodiscard]] std::vector<std::string> keys() const;

  /// Returns the tensor that it holds.
  [[nodiscard]] at::Tensor tensor() const;
  /// Returns the integer that it holds. A whole float, or a tensor with one such element, also serves.
  [[nodiscard]] std::int64_t integer() const;
  /// Returns the number that it holds. A tensor with one element also serves.
  [[nodiscard]] double real() const;
  /// Returns the bool that it holds. A tensor with one bool also serves.
  [[nodiscard]] bool boolean() const;
  /// Returns the string that it holds.
  [[nodiscard]] std::string string() const;

  /// Returns the c10::IValue that it wraps.
  [[nodiscard]] const c10::IValue& ivalue() const { return value_; }

 private:
  c10::IValue value_;
};

}  // namespace ferry
