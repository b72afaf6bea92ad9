// Writes dense tensors as PyTorch does in any file, as calls that make views of storages.
#pragma once

#include <optional>
#include <vector>

#include "formats/torch/tensor_writer.h"

namespace ferry::detail {

/// This class numbers the storages in order of first use. A derived class writes them.
class ViewWriter : public TensorWriter {
 public:
  explicit ViewWriter(const Document& document, PickleStyle style = {});

  [[nodiscard]] const std::vector<StorageId>& storages() const { return storages_; }

 protected:
  [[nodiscard]] std::int64_t key_of(StorageId id) const { return uses_[id].key; }

  /// Returns the device that the storage is saved with.
  [[nodiscard]] std::string_view tag_of(StorageId id) const;

  /// Returns the one dtype that all uses of the storage have, or uint8.
  [[nodiscard]] DType common_dtype(StorageId id) const {
    return uses_[id].mixed ? DType::uint8 : uses_[id].dtype.value_or(DType::uint8);
  }

 private:
  struct Use {
    std::int64_t key = -1;
    std::optional<DType> dtype{};
    bool mixed = false;
    bool only_dense = true;
  };

  void note_use(StorageId id, std::optional<DType> dtype, bool dense);
  [[nodiscard]] bool is_host_copy(StorageId id) const;
  void emit_dense(Part part, NodeId node) override;
  void emit_view(Part part, const Tensor& tensor, bool requires_grad);

  std::vector<Use> uses_;
  std::vector<StorageId> storages_;
};

/// Warns if the document has safetensors metadata, for which a pickle has no place.
void warn_of_lost_metadata(const Document& document, OutputPlan& plan);

}  // namespace ferry::detail
