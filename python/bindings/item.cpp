// Binds ferry::Item.
#include "records.h"

namespace ferry::python {
namespace {

nb::tuple strides_tuple(const TensorInfo& info) { return nb::tuple(nb::cast(info.strides)); }

/// Returns true if a buffer's elements, given in the notation of Python's `struct` module, can hold `dtype`.
/// Bytes and unsigned integers of the same size take the raw bits of any dtype.
bool can_hold(std::string_view format, std::size_t size, DType dtype) {
  format.remove_prefix(std::min(format.find_first_not_of("@=<"), format.size()));
  const auto is_among = [format](std::string_view letters) {
    return format.size() == 1 && letters.find(format) != letters.npos;
  };
  if (is_among("Bc")) return true;
  if (size != item_size(dtype)) return false;
  if (is_among("HILQ")) return true;
  switch (facts(dtype).family) {
    case Family::floating: return is_among("efd") && dtype != DType::bfloat16;
    case Family::complex: return format == "Zf" || format == "Zd";
    case Family::integer: return is_among("bhilq") && to_string(dtype).starts_with("int");
    case Family::boolean: return format == "?";
    default: return false;
  }
}

/// Calls `read` on the memory of any writable, contiguous Python buffer.
template <void (Item::*Read)(std::span<std::byte>) const>
void read_into(const Item& item, nb::handle out) {
  Py_buffer buffer{};
  if (PyObject_GetBuffer(out.ptr(), &buffer, PyBUF_WRITABLE | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) != 0)
    throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  const std::string_view format = buffer.format != nullptr ? buffer.format : "B";
  if (const DType dtype = item.tensor().dtype;
      !can_hold(format, static_cast<std::size_t>(buffer.itemsize), dtype)) {
    fail(ErrorKind::argument,
         text("{} is {}, which a buffer of the format '{}' cannot hold.", item.path(), to_string(dtype),
              escaped(format)),
         "Pass a buffer of that dtype or of bytes. To get another dtype, call edit(cast=...) first.");
  }
  without_gil([&] {
    (item.*Read)({static_cast<std::byte*>(buffer.buf), static_cast<std::size_t>(buffer.len)});
  });
}

nb::object plain_value(const Item& item) {
  switch (item.kind()) {
    case ItemKind::none: return nb::none();
    case ItemKind::boolean: return nb::bool_(item.boolean());
    case ItemKind::integer: return nb::int_(nb::handle(to_str(item.string())));
    case ItemKind::real: return nb::float_(item.real());
    case ItemKind::string: return to_str(item.string());
    case ItemKind::device: return nb::cast(item.device());
    case ItemKind::bytes: {
      const std::string bytes = item.string();
      return nb::bytes(bytes.data(), bytes.size());
    }
    default: break;
  }
  fail(ErrorKind::mismatch,
       text("{} is of the kind {} ({}), which is not a plain value.", item.path(), to_string(item.kind()),
            item.type_name()),
       item.kind() == ItemKind::tensor ? "Use its `tensor` and `read()`." : "Go through its `children()`.");
}

}  // namespace

template <>
struct Record<TensorInfo> {
  using T = TensorInfo;
  static constexpr auto kClass = python_class("tensorferry._item.TensorInfo");
  static constexpr std::tuple kFields{Field{"kind", &T::kind},
                                      Field{"dtype", &T::dtype},
                                      Field{"shape", shape_tuple<T>},
                                      Field{"strides", strides_tuple},
                                      Field{"offset", &T::offset},
                                      Field{"device", &T::device},
                                      Field{"nbytes", &T::nbytes},
                                      Field{"storage", &T::storage},
                                      Field{"storage_nbytes", &T::storage_nbytes}};
};

void bind_item(nb::module_& module) {
  nb::class_<Item>(module, "Item")
      .def("kind", &Item::kind)
      .def("type_name", &Item::type_name)
      .def("path", &Item::path)
      .def("key", [](const Item& item) { return to_str(item.key()); })
      .def("index", &Item::index)
      .def(
          "at", [](const Item& item, std::string_view path) { return item[path]; }, "path"_a)
      .def("contains", &Item::contains, "path"_a)
      .def("children", &Item::children)
      .def("same_as", &Item::same_as)
      .def("value", plain_value)
      .def("tensor", &Item::tensor)
      .def("read", read_into<&Item::read>, "out"_a)
      .def("read_storage", read_into<&Item::read_storage>, "out"_a);
}

}  // namespace ferry::python
