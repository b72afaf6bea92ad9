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

/// A checkpoint or a part of one, browsed by the paths that `ferry ls` prints. It wraps a c10::IValue, so
/// copies of a dict, a list or a tensor share their contents. A Python object is a dict of its attributes.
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

  [[nodiscard]] static Value dict(std::initializer_list<std::pair<std::string, Value>> items = {});
  [[nodiscard]] static Value list(const std::vector<Value>& items = {});

  /// Returns the value at `path`. Throws ErrorKind::no_match, with the nearest paths, if there is none.
  [[nodiscard]] Value operator[](std::string_view path) const;
  [[nodiscard]] bool contains(std::string_view path) const;

  /// Replaces the value at `path`, or adds the path's last key to the dict that the rest of the path names.
  void set(std::string_view path, const Value& value);
  /// Removes the value at `path`, if there is one. An item of a list is replaced with None.
  void erase(std::string_view path);

  /// Returns the paths of a dict's or a list's items, relative to it. Any other value has none.
  [[nodiscard]] std::vector<std::string> keys() const;

  // Each throws ErrorKind::mismatch for a value of another type. A tensor of one element serves as a number.
  [[nodiscard]] at::Tensor tensor() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::string string() const;

  [[nodiscard]] const c10::IValue& ivalue() const { return value_; }

 private:
  c10::IValue value_;
};

}  // namespace ferry
