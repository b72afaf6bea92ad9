// Turns a live object into a document. Python's pickler walks the object, and asks Capture about each thing
// that it meets. Tensors and storages become nodes at once, and the pickle only refers to those by number.
#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/flat_map.h"
#include "base/limits.h"
#include "codec/pickle_reader.h"
#include "device_copier.h"
#include "formats/large_bytes.h"
#include "formats/torch/embedded_storages.h"
#include "formats/torch/lift_tensors.h"
#include "graph/values.h"
#include "load/placeholders.h"

namespace ferry::python {
namespace {

using Objects = nb::typed<nb::list, nb::object>;

constexpr std::string_view kSubject = "the object to save";

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Holds an interned attribute name. Looking up a dozen attributes is most of the cost of a small tensor.
class Name {
 public:
  explicit Name(const char* text) : name_(checked(PyUnicode_InternFromString(text))) {}
  [[nodiscard]] nb::object of(nb::handle object) const {
    return checked(PyObject_GetAttr(object.ptr(), name_.ptr()));
  }
  [[nodiscard]] nb::object call(nb::handle object) const {
    return checked(PyObject_CallMethodObjArgs(object.ptr(), name_.ptr(), nullptr));
  }

 private:
  nb::object name_;
};

/// Bytes never change, so even a save in the background can borrow them.
SourcePtr borrowed_source(const nb::bytes& bytes) {
  return memory_source(std::string(kSubject), {static_cast<const std::byte*>(bytes.data()), bytes.size()},
                       keep_alive(bytes));
}

bool is_true(const nb::object& flag) { return flag.ptr() == Py_True; }

class Capture {
 public:
  /// `torch` is a tensorferry._saving.capture.TorchFacts. `omitted` are objects that must not be pickled.
  Capture(nb::handle torch, const Objects& omitted)
      : tensor_type_(torch.attr("tensor")),
        parameter_type_(torch.attr("parameter")),
        storage_types_(torch.attr("storages")),
        strided_(torch.attr("strided")),
        split_(torch.attr("split")),
        locate_(torch.attr("locate")),
        admit_(torch.attr("admit")),
        cpu_is_cpu_(is_true(torch.attr("cpu_is_cpu"))),
        cdata_(nb::cast<const char*>(torch.attr("storage_identity"))),
        hooks_(nb::cast<const char*>(torch.attr("backward_hooks"))) {
    wrapper_.document.name = kSubject;
    for (const nb::handle object : omitted) {
      const NodeId stub = graph().add_object(
          {.callable = graph().add_global("builtins", "object"), .args = Graph::kEmptyTuple});
      stubs_.emplace_back(stub, nb::borrow(object));
      nodes_.try_emplace(object.ptr(), stub);
    }
  }

  /// Serves as the pickler's `persistent_id`.
  std::optional<NodeId> identify(nb::handle object) {
    if (PyUnicode_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr()) ||
        PyFloat_CheckExact(object.ptr()))
      return std::nullopt;
    if (const NodeId* known = nodes_.find(object.ptr())) return *known;
    latest_ = nb::borrow(object);
    const nb::handle type = object.type();
    std::optional<NodeId> node;
    if (type.is(tensor_type_) || type.is(parameter_type_)) {
      node = plain_tensor(object);
    } else if (is_storage(type)) {
      node = any_storage(object);
    } else if (PyBytes_CheckExact(object.ptr()) && nb::len(object) >= kLargeBytes) {
      node = add_large_bytes(wrapper_.document, borrowed_source(nb::borrow<nb::bytes>(object)));
    }
    if (!node) return std::nullopt;
    nodes_.try_emplace(object.ptr(), *node);
    alive_.push_back(latest_);  // Otherwise a temporary's address could be reused.
    return node;
  }

  [[nodiscard]] nb::object latest() const { return latest_; }

  /// Reads the pickle into the document, and hands that over. It may be called only once.
  PythonDocument finish(const nb::bytes& pickle) {
    const SourcePtr source = borrowed_source(pickle);
    Document& document = wrapper_.document;
    without_gil([&] {
      const auto first = static_cast<NodeId>(graph().size());
      Cursor cursor(*source, document.name);
      // A save is not held to the reader's limit, but a container's size has to fit 32 bits.
      document.root = read_streamed_pickle(source, cursor, document,
                                           {.ids_are_nodes = true, .limits = {.opcodes = kNoNode}});
      restore_placeholders(graph(), first);
      lift_embedded_storages(document, first, nullptr);
      lift_live_tensors(document, first);
    });
    return std::move(wrapper_);
  }

  /// Returns the omitted objects that the document still needs, because some other path leads to them.
  [[nodiscard]] Objects still_needed(const PythonDocument& wrapper) const {
    nb::list needed;
    if (stubs_.empty()) return needed;
    const std::vector<NodeId> nodes = reachable_nodes(wrapper.document);
    const std::unordered_set<NodeId> reachable(nodes.begin(), nodes.end());
    for (const auto& [stub, object] : stubs_) {
      if (reachable.contains(stub)) needed.append(object);
    }
    return needed;
  }

 private:
  Graph& graph() { return wrapper_.document.graph; }

  static void lift_live_tensors(Document& document, NodeId first) {
    try {
      lift_tensors(document, first);
    } catch (const DamageError& error) {
      fail(ErrorKind::unsupported, text("a tensor cannot be saved: {}.", error.detail()),
           "A tensor whose storage was freed, as under FSDP, has no values to save. Gather it first, or drop "
           "it.");
    }
  }

  [[nodiscard]] bool is_storage(nb::handle type) const {
    for (const nb::handle storage : storage_types_) {
      if (PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type.ptr()),
                           reinterpret_cast<PyTypeObject*>(storage.ptr())) != 0)
        return true;
    }
    return false;
  }

  std::optional<DType> dtype_of(const nb::object& dtype) {
    const auto [found, added] = dtypes_.try_emplace(dtype.ptr());
    if (added)
      found->second = find_dtype(&DTypeFacts::name, to_bytes(nb::str(dtype)).substr(sizeof "torch." - 1));
    return found->second;
  }

  Dims dims(const nb::object& tuple) {
    scratch_.clear();
    for (const nb::handle size : nb::borrow<nb::tuple>(tuple))
      scratch_.push_back(nb::cast<std::int64_t>(size));
    return graph().keep(scratch_);
  }

  /// Says where the storages of one device go. `copier` is None if its tensors have to pickle themselves.
  struct Accelerator {
    nb::object device;
    nb::object copier = nb::none();
    Device tag{};
    std::shared_ptr<DeviceSource> source{};
  };

  const Accelerator& accelerator_of(nb::handle tensor) {
    nb::object device = device_.of(tensor);
    for (const Accelerator& known : accelerators_) {
      if (known.device.equal(device)) return known;
    }
    const nb::object parts = admit_(tensor);
    if (parts.is_none()) return accelerators_.emplace_back(Accelerator{std::move(device)});
    return accelerators_.emplace_back(Accelerator{std::move(device), parts[0],
                                                  Device::from_tag(nb::cast<std::string_view>(parts[1])),
                                                  nb::cast<const DeviceStorages&>(parts[2]).source});
  }

  /// Captures a dense tensor without attributes. Every other tensor pickles itself, down to its storages.
  std::optional<NodeId> plain_tensor(nb::handle object) {
    if (!layout_.of(object).is(strided_) || is_true(is_nested_.of(object))) return std::nullopt;
    const std::optional<DType> dtype = dtype_of(dtype_.of(object));
    if (!dtype || facts(*dtype).family == Family::quantized || nb::len(dict_.of(object)) != 0)
      return std::nullopt;
    // PyTorch warns that a tensor's hooks are not saved.
    if (!object.type().is(parameter_type_) && nb::bool_(hooks_.of(object))) return std::nullopt;
    const Accelerator* accelerator = is_true(is_cpu_.of(object)) ? nullptr : &accelerator_of(object);
    if (accelerator != nullptr && accelerator->copier.is_none()) return std::nullopt;
    Tensor tensor{.dtype = *dtype,
                  .requires_grad = is_true(requires_grad_.of(object)),
                  .parameter = object.type().is(parameter_type_),
                  .conjugate = facts(*dtype).family == Family::complex && is_true(is_conj_.call(object)),
                  .negative = is_true(is_neg_.call(object)),
                  .shape = dims(shape_.of(object)),
                  .strides = dims(stride_.call(object)),
                  .offset = nb::cast<std::int64_t>(storage_offset_.call(object))};
    const nb::object untyped = untyped_storage_.call(object);
    tensor.storage = accelerator != nullptr ? device_storage_id(untyped, *accelerator, tensor, object)
                                            : storage_id(untyped, true);
    const Extent viewed = viewed_bytes(tensor);
    const bool in_bounds =
        viewed.offset + viewed.size <= wrapper_.document.storages[tensor.storage].blob.size();
    return in_bounds && tensor.shape.size() <= kMaxDimensions ? std::optional(graph().add_tensor(tensor))
                                                              : std::nullopt;
  }

  NodeId any_storage(nb::handle object) {
    const nb::object parts = split_(object);
    std::optional<DType> dtype = parts[1].is_none() ? std::nullopt : dtype_of(parts[1]);
    if (dtype && facts(*dtype).storage_class.empty()) dtype.reset();
    return graph().add_storage({storage_id(parts[0], false), dtype});
  }

  /// A tensor whose elements are just its storage goes to the copier too, which saves it making one.
  StorageId device_storage_id(const nb::object& untyped, const Accelerator& accelerator, const Tensor& tensor,
                              nb::handle object) {
    const auto [found, added] =
        storages_.try_emplace(nb::cast<std::uintptr_t>(cdata_.of(untyped)), kNoStorage);
    if (!added) return *found;
    const auto size = nb::cast<std::size_t>(nbytes_.call(untyped));
    const bool is_whole = is_contiguous(tensor) && !tensor.conjugate && !tensor.negative &&
                          element_count(tensor.shape) * item_size(tensor.dtype) == size;
    nb::borrow<nb::list>(parts_.of(accelerator.copier)).append(is_whole ? object : nb::handle(untyped));
    wrapper_.owners.push_back(untyped);
    const std::uint64_t offset = accelerator.source->add_storage(size);
    return *found = wrapper_.document.add_storage(
               {.blob = {.source = accelerator.source, .offset = offset, .stored_size = size},
                .device = accelerator.tag});
  }

  StorageId storage_id(const nb::object& untyped, bool on_cpu) {
    const auto [found, added] =
        storages_.try_emplace(nb::cast<std::uintptr_t>(cdata_.of(untyped)), kNoStorage);
    if (!added) return *found;
    const auto size = nb::cast<std::size_t>(nbytes_.call(untyped));
    Storage storage{.blob = {.stored_size = size}};
    nb::object on_device = nb::none();
    if (!on_cpu || !cpu_is_cpu_) {
      const nb::object parts = locate_(untyped);
      storage.device = Device::from_tag(nb::cast<std::string_view>(parts[0]));
      on_device = parts[1];
    }
    if (on_device.is_none()) {
      const std::byte* data = to_pointer(nb::cast<std::uintptr_t>(data_ptr_.call(untyped)));
      if (data == nullptr && size > 0)
        fail(ErrorKind::unsupported, "a tensor to save has no memory behind it.",
             "Save a clone of it, or drop it.");
      storage.blob.source = memory_source({}, {data, size}, nullptr);
    } else {
      const auto& source = nb::cast<const DeviceStorages&>(on_device).source;
      storage.blob.offset = source->add_storage(size);
      storage.blob.source = source;
    }
    wrapper_.owners.push_back(untyped);
    return *found = wrapper_.document.add_storage(std::move(storage));
  }

  PythonDocument wrapper_{CheckpointState::wrap({})};
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::tuple storage_types_;
  nb::object strided_;
  nb::object split_;
  nb::object locate_;
  nb::object admit_;
  bool cpu_is_cpu_;
  nb::object latest_ = nb::none();
  std::vector<nb::object> alive_;
  std::deque<Accelerator> accelerators_;
  std::vector<std::pair<NodeId, nb::object>> stubs_;
  FlatMap<PyObject*, NodeId> nodes_;
  std::unordered_map<PyObject*, std::optional<DType>> dtypes_;
  FlatMap<std::uintptr_t, StorageId> storages_;
  std::vector<std::int64_t> scratch_;
  Name is_cpu_{"is_cpu"}, layout_{"layout"}, is_nested_{"is_nested"}, dtype_{"dtype"}, dict_{"__dict__"};
  Name requires_grad_{"requires_grad"}, is_conj_{"is_conj"}, is_neg_{"is_neg"}, shape_{"shape"},
      stride_{"stride"};
  Name storage_offset_{"storage_offset"}, untyped_storage_{"untyped_storage"}, nbytes_{"nbytes"},
      data_ptr_{"data_ptr"};
  Name device_{"device"}, parts_{"parts"}, cdata_, hooks_;
};

}  // namespace

void bind_capture(nb::module_& module) {
  bind_device_storages(module);
  nb::class_<Capture>(module, "Capture")
      .def(nb::init<nb::handle, const Objects&>(), "torch"_a, "omitted"_a)
      .def("identify", &Capture::identify, "obj"_a.none())
      .def_prop_ro("latest", &Capture::latest)
      .def("finish", &Capture::finish, "pickle"_a)
      .def("still_needed", &Capture::still_needed, "document"_a);
}

}  // namespace ferry::python
