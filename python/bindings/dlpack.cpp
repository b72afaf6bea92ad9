#include "dlpack.h"

#include <algorithm>
#include <memory>

#include "base/dtype_table.h"

namespace ferry::python {
namespace {

// The DLPack standard defines the layouts of these structs.
struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Description {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t dimensions;
  std::uint8_t type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Unversioned {
  Description description;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  Version version;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Description description;
};

struct Exchange {
  Version version;
  void* older;
  void* allocate;
  void* export_tensor;
  int (*import_tensor)(void* tensor, void** object);
};

constexpr std::int32_t kCpu = 1;

std::uint8_t type_code(DType dtype) {
  if (dtype == DType::uint8) return 1;
  if (dtype == DType::bfloat16) return 4;
  switch (facts(dtype).family) {
    case Family::floating: return 2;
    case Family::complex: return 5;
    case Family::boolean: return 6;
    default: return 0;
  }
}

/// Owns the memory of an exported tensor. It lives as long as the tensor's storage, and may be destroyed on
/// any thread without the GIL.
template <typename Managed>
struct Exported {
  Managed managed{};
  HostBytes bytes;
  std::vector<std::int64_t> dims;

  Exported(HostBytes owned, DType dtype, Dims shape, Dims strides)
      : bytes(owned), dims(2 * shape.size() + 1) {
    std::ranges::copy(strides, std::ranges::copy(shape, dims.begin()).out);
    managed.description = {bytes.data,
                           kCpu,
                           0,
                           static_cast<std::int32_t>(shape.size()),
                           type_code(dtype),
                           static_cast<std::uint8_t>(8 * item_size(dtype)),
                           1,
                           dims.data(),
                           &dims[shape.size()],
                           0};
    managed.context = this;
    managed.deleter = [](Managed* self) { delete static_cast<Exported*>(self->context); };
  }
  Exported(const Exported&) = delete;
  Exported& operator=(const Exported&) = delete;
  ~Exported() { bytes.release(bytes.context); }
};

/// Frees the tensor unless a consumer has taken it over, which it shows by renaming the capsule.
void free_unconsumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor") == 0) return;
  auto* managed = static_cast<Unversioned*>(PyCapsule_GetPointer(capsule, "dltensor"));
  managed->deleter(managed);
}

}  // namespace

TensorMaker::TensorMaker(nb::handle exchange, nb::object from_capsule)
    : from_capsule_(std::move(from_capsule)) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(exchange.ptr(), kName) == 0) return;
  const auto* table = static_cast<const Exchange*>(PyCapsule_GetPointer(exchange.ptr(), kName));
  if (table->version.major == 1) import_ = table->import_tensor;
}

nb::object TensorMaker::make(HostBytes bytes, DType dtype, Dims shape, Dims strides) const {
  if (import_ != nullptr) {
    auto* exported = new Exported<Versioned>(bytes, dtype, shape, strides);
    exported->managed.version = {1, 0};
    void* object = nullptr;
    if (import_(&exported->managed, &object) != 0) throw nb::python_error();
    return nb::steal(static_cast<PyObject*>(object));
  }
  auto exported = std::make_unique<Exported<Unversioned>>(bytes, dtype, shape, strides);
  const nb::object capsule = nb::steal(PyCapsule_New(&exported->managed, "dltensor", free_unconsumed));
  if (!capsule) throw nb::python_error();
  exported.release();  // NOLINT(bugprone-unused-return-value): the capsule owns it now.
  return from_capsule_(capsule);
}

}  // namespace ferry::python
