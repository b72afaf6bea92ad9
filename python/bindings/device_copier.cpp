#include "device_copier.h"

#include <tuple>

#include "base/fail.h"
#include "callbacks.h"

namespace ferry::python {
namespace {

/// Calls a tensorferry._torch.staging.DeviceCopier, from any thread.
class PythonCopier final : public DeviceCopier {
 public:
  explicit PythonCopier(nb::handle copier) : copier_(keep_alive(copier)) {}

  std::byte* add_buffer(std::size_t size) override {
    return to_pointer(call<std::uintptr_t>("add_buffer", size));
  }

  bool copy_ranges(std::span<const Range> ranges, std::size_t buffer) override {
    std::vector<std::tuple<std::size_t, std::int64_t, std::int64_t>> rows;
    for (const Range& range : ranges) rows.emplace_back(range.storage, range.offset, range.size);
    return call<bool>("copy_ranges", rows, buffer);
  }

  bool copy_view(const View& view, std::size_t buffer) override {
    return call<bool>("copy_view", view.storage, view.word_size, view.offset, view.shape, view.strides,
                      buffer);
  }

 private:
  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const nb::gil_scoped_acquire acquired;
    if (!acquired) fail(ErrorKind::unsupported, "Python is shutting down.");
    return nb::cast<Result>(nb::handle(copier_.get()).attr(method)(arguments...));
  }

  std::shared_ptr<PyObject> copier_;
};

}  // namespace

void bind_device_storages(nb::module_& module) {
  nb::class_<DeviceStorages>(module, "DeviceStorages")
      .def(
          "__init__",
          [](DeviceStorages* self, nb::handle copier) {
            new (self) DeviceStorages{
                std::make_shared<DeviceSource>("the object to save", std::make_unique<PythonCopier>(copier))};
          },
          "copier"_a);
}

}  // namespace ferry::python
