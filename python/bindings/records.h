// Structs cross between C++ and Python as dataclasses, field by field and by name.
//
//     template <>
//     struct Record<Slice> {
//       static constexpr auto kClass = python_class("tensorferry._rows.Slice");
//       static constexpr std::tuple kFields{Field{"offset", &Slice::offset}, Field{"size", &Slice::size}};
//     };
//
// A Device and the public enumerations cross as their names.
#pragma once

#include <array>
#include <functional>
#include <tuple>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "bindings.h"
#include "tensorferry/inventory.h"

namespace ferry::python {

/// `get` is a pointer to a member, or a function of the struct. A field with a function is converted only
/// from C++ to Python.
template <typename Get>
struct Field {
  const char* name;
  Get get;
};
template <typename Get>
Field(const char*, Get) -> Field<Get>;

template <typename Struct>
struct Record {};

template <std::size_t Size>
constexpr auto python_class(const char (&name)[Size]) {  // NOLINT(*-avoid-c-arrays)
  return nb::detail::const_name(name);
}

/// Returns the `shape` of a row as a tuple, with None for a ragged dimension.
template <typename Row>
nb::tuple shape_tuple(const Row& row) {
  nb::list shape;
  for (const std::int64_t size : row.shape) shape.append(size < 0 ? nb::none() : nb::object(nb::int_(size)));
  return nb::tuple(shape);
}

template <>
struct Record<OtherData> {
  using T = OtherData;
  static constexpr auto kClass = python_class("tensorferry._inventory.OtherData");
  static constexpr std::tuple kFields{Field{"path", &T::path}, Field{"nbytes", &T::nbytes}};
};

/// Converts an enumeration whose values run from 0 to `Last` to and from what to_string() gives.
template <auto Last>
struct EnumAsName {
  using Value = decltype(Last);
  Value value{};

  bool from_python(nb::handle source, std::uint32_t /*flags*/,
                   nb::detail::cleanup_list* /*cleanup*/) noexcept {
    std::string_view name;
    if (!nb::try_cast(source, name)) return false;
    for (int number = 0; number <= static_cast<int>(Last); ++number) {
      value = static_cast<Value>(number);
      if (to_string(value) == name) return true;
    }
    return false;
  }

  static nb::handle from_cpp(Value source, nb::rv_policy /*policy*/,
                             nb::detail::cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_FromStringAndSize(to_string(source).data(), std::ssize(to_string(source)));
  }

  static constexpr auto Name = nb::detail::const_name("str");
  template <typename T>
  using Cast = Value;
  template <typename T>
  static constexpr bool can_cast() {
    return true;
  }
  explicit operator Value() const { return value; }
};

/// Runs `make`, and turns what it throws into the null result and pending exception that nanobind expects.
template <typename Make>
nb::handle made_or_null(const Make& make) noexcept {
  try {
    return make().release();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
  return {};
}

}  // namespace ferry::python

// NOLINTBEGIN(readability-identifier-naming): nanobind chooses these names.
namespace nanobind::detail {

template <>
struct type_caster<ferry::DType> : ferry::python::EnumAsName<ferry::DType::uint7> {};
template <>
struct type_caster<ferry::TensorKind> : ferry::python::EnumAsName<ferry::TensorKind::storage> {};
template <>
struct type_caster<ferry::Role> : ferry::python::EnumAsName<ferry::Role::gradient> {};

template <>
struct type_caster<ferry::ItemKind> : ferry::python::EnumAsName<ferry::ItemKind::object> {};
template <>
struct type_caster<ferry::ChangeKind> : ferry::python::EnumAsName<ferry::ChangeKind::code> {};
template <>
struct type_caster<ferry::CheckRule> : ferry::python::EnumAsName<ferry::CheckRule::weights_only> {};
template <>
struct type_caster<ferry::OutputFormat> : ferry::python::EnumAsName<ferry::OutputFormat::joblib> {};

template <>
struct type_caster<ferry::Device> {
  NB_TYPE_CASTER(ferry::Device, const_name("str"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const object encoded = steal(PyUnicode_AsEncodedString(source.ptr(), "utf-8", "surrogateescape"));
    if (!encoded) return PyErr_Clear(), false;
    value = ferry::Device::from_tag({borrow<bytes>(encoded).c_str(), borrow<bytes>(encoded).size()});
    return true;
  }

  static handle from_cpp(const Value& device, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return ferry::python::made_or_null([&] { return ferry::python::to_str(device.str()); });
  }
};

template <typename Struct>
struct type_caster<Struct, enable_if_t<(ferry::python::Record<Struct>::kClass.type_count() == 0)>> {
  using Record = ferry::python::Record<Struct>;
  NB_TYPE_CASTER(Struct, Record::kClass)

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const auto read = [&](const auto& field) {
      if constexpr (std::is_member_object_pointer_v<decltype(field.get)>) {
        const object attribute = getattr(source, field.name, handle());
        return attribute.is_valid() && try_cast(attribute, value.*field.get);
      } else {
        return true;
      }
    };
    return std::apply([&](const auto&... fields) { return (read(fields) && ...); }, Record::kFields);
  }

  static handle from_cpp(const Struct& source, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return ferry::python::made_or_null([&] {
      return std::apply([&](const auto&... fields) { return construct(source, fields...); }, Record::kFields);
    });
  }

 private:
  template <typename... Fields>
  static object construct(const Struct& source, const Fields&... fields) {
    // Both are kept for the life of the process. Importing can release the GIL, so a static initializer's
    // lock could deadlock here.
    static PyObject* type = nullptr;
    static PyObject* names = nullptr;
    if (type == nullptr) {
      names = make_tuple(steal(PyUnicode_InternFromString(fields.name))...).release().ptr();
      type = module_::import_("pkgutil").attr("resolve_name")(Record::kClass.text).release().ptr();
    }
    const std::array<object, sizeof...(Fields)> values{cast(std::invoke(fields.get, source))...};
    std::array<PyObject*, sizeof...(Fields)> arguments{};
    for (std::size_t i = 0; i < values.size(); ++i) arguments[i] = values[i].ptr();
    object made = steal(PyObject_Vectorcall(type, arguments.data(), 0, names));
    if (!made) throw python_error();
    return made;
  }
};

}  // namespace nanobind::detail
// NOLINTEND(readability-identifier-naming)
