#include "tensorferry/torch/value.h"

#include "base/fail.h"
#include "graph/selection.h"
#include "value_items.h"

namespace ferry {
namespace detail {

Segment ValueItem::segment() const {
  if (key.isInt()) return Segment::index(key.toInt());
  if (!key.isString()) return Segment::special("value");
  // A loaded object keeps special parts such as `<args>` under keys with those angle brackets.
  const std::string_view name = key.toStringRef();
  return name.size() > 2 && name.front() == '<' && name.back() == '>'
             ? Segment::special(name.substr(1, name.size() - 2))
             : Segment::name(name);
}

std::vector<ValueItem> items_of(const c10::IValue& value) {
  std::vector<ValueItem> items;
  if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) items.push_back({item.key(), item.value()});
  } else if (value.isList() || value.isTuple()) {
    for (const c10::IValue& item :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      items.push_back({std::int64_t{std::ssize(items)}, item});
    }
  }
  return items;
}

namespace {

std::string path_of(const ValueItem& item) {
  std::string path;
  append_segment(path, item.segment());
  return path;
}

std::optional<ValueItem> find_item(const c10::IValue& holder, const Selector& path, std::size_t position) {
  if (holder.isGenericDict()) {  // Most keys can be looked up. An integer wins over the string of its digits.
    const std::optional<std::string_view> name = path.literal(position);
    const c10::impl::GenericDict dict = holder.toGenericDict();
    const auto found = name && !is_integer_text(*name) ? dict.find(std::string(*name)) : dict.end();
    if (found != dict.end()) return ValueItem{found->key(), found->value()};
  }
  std::optional<ValueItem> found;
  for (ValueItem& item : items_of(holder)) {
    if (path.names(position, item.segment()) && (!found || item.key.isInt())) found = std::move(item);
  }
  return found;
}

/// Follows a path as far as it leads.
struct Lookup {
  Selector path;
  c10::IValue holder;  ///< The last segment that was tried was looked up in this.
  std::optional<ValueItem> item;
  std::size_t position = 0;
  std::string holder_path;  ///< This is the holder's path, with a final slash.

  Lookup(const c10::IValue& root, std::string_view text) : path(text), item(ValueItem{{}, root}) {
    if (path.has_wildcards())
      fail(ErrorKind::argument, c10::str("'", escaped(text), "' has a wildcard, but must name one thing."),
           "Put \"quotes\" around a key that holds a *.");
    for (; position < path.size() && item; ++position) {
      if (position > 0) holder_path += path_of(*item) + '/';
      holder = item->value;
      item = find_item(holder, path, position);
    }
  }

  [[noreturn]] void fail_missing() const {
    std::vector<std::string> paths;
    for (const ValueItem& sibling : items_of(holder)) paths.push_back(holder_path + path_of(sibling));
    fail_no_match("the checkpoint", path, paths);
  }

  void assign(const c10::IValue& key, const c10::IValue& value) const {
    if (holder.isGenericDict()) {
      holder.toGenericDict().insert_or_assign(key, value);
    } else if (holder.isList()) {
      holder.toList().set(static_cast<std::size_t>(key.toInt()), value);
    } else {
      fail(ErrorKind::unsupported, c10::str("'", escaped(path.text()), "' is not in a dict or a list."),
           "Replace what holds it instead.");
    }
  }
};

[[noreturn]] void fail_type(const c10::IValue& value, std::string_view wanted) {
  fail(ErrorKind::mismatch,
       c10::str("expected ", wanted, ", but the value is of the type ", value.tagKind(), "."),
       "Check its path with `ferry ls`, or with keys().");
}

c10::IValue as_number(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().numel() == 1 ? c10::IValue(value.toTensor().item()) : value;
}

}  // namespace
}  // namespace detail

Value Value::dict(std::initializer_list<std::pair<std::string, Value>> items) {
  c10::impl::GenericDict dict = detail::new_dict();
  for (const auto& [key, value] : items) dict.insert_or_assign(key, value.value_);
  return dict;
}

Value Value::list(const std::vector<Value>& items) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const Value& item : items) list.push_back(item.value_);
  return list;
}

Value Value::operator[](std::string_view path) const {
  const detail::Lookup lookup(value_, path);
  if (!lookup.item) lookup.fail_missing();
  return lookup.item->value;
}

bool Value::contains(std::string_view path) const { return detail::Lookup(value_, path).item.has_value(); }

void Value::set(std::string_view path, const Value& value) {
  const detail::Lookup lookup(value_, path);
  if (lookup.item) return lookup.assign(lookup.item->key, value.value_);
  const std::optional<std::string_view> key = lookup.path.dotted_prefix();
  if (lookup.position < lookup.path.size() || !key || !lookup.holder.isGenericDict()) lookup.fail_missing();
  lookup.assign(std::string(*key), value.value_);
}

void Value::erase(std::string_view path) {
  const detail::Lookup lookup(value_, path);
  if (!lookup.item) return;
  if (!lookup.holder.isGenericDict()) return lookup.assign(lookup.item->key, {});
  static_cast<void>(lookup.holder.toGenericDict().erase(lookup.item->key));
}

std::vector<std::string> Value::keys() const {
  std::vector<std::string> paths;
  for (const detail::ValueItem& item : detail::items_of(value_)) paths.push_back(detail::path_of(item));
  return paths;
}

at::Tensor Value::tensor() const {
  if (!value_.isTensor()) detail::fail_type(value_, "a tensor");
  return value_.toTensor();
}

std::int64_t Value::integer() const {
  const c10::IValue number = detail::as_number(value_);
  if (number.isInt()) return number.toInt();
  // Python's optimizers count their steps in floats.
  if (!number.isDouble() || std::trunc(number.toDouble()) != number.toDouble() ||
      std::abs(number.toDouble()) > 0x1p62) {
    detail::fail_type(value_, "an integer");
  }
  return static_cast<std::int64_t>(number.toDouble());
}

double Value::real() const {
  const c10::IValue number = detail::as_number(value_);
  if (!number.isDouble() && !number.isInt()) detail::fail_type(value_, "a number");
  return number.toScalar().toDouble();
}

bool Value::boolean() const {
  const c10::IValue flag = detail::as_number(value_);
  if (!flag.isBool()) detail::fail_type(value_, "a bool");
  return flag.toBool();
}

std::string Value::string() const {
  if (!value_.isString()) detail::fail_type(value_, "a string");
  return value_.toStringRef();
}

}  // namespace ferry
