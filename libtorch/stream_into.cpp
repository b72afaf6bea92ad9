#include "stream_into.h"

#include <algorithm>
#include <unordered_map>

#include "bridge.h"
#include "storages.h"

namespace ferry::detail {
namespace {

/// Copies the flat `values` to the elements of `target` that start at the row-major position `first`.
void copy_elements(const at::Tensor& target, std::int64_t first, const at::Tensor& values) {
  if (target.is_contiguous()) {
    target.view(-1).narrow(0, first, values.numel()).copy_(values);
    return;
  }
  // The range is at most the end of one row, then some whole rows, then the start of another row.
  const std::int64_t row_size = target.numel() / target.size(0);
  for (std::int64_t done = 0, count = 0; done < values.numel(); done += count) {
    const std::int64_t row = (first + done) / row_size;
    const std::int64_t column = (first + done) % row_size;
    const std::int64_t left = values.numel() - done;
    if (column == 0 && left >= row_size) {
      const at::Tensor rows = target.narrow(0, row, left / row_size);
      count = rows.numel();
      rows.copy_(values.narrow(0, done, count).view(rows.sizes()));
    } else {
      count = std::min(row_size - column, left);
      copy_elements(target.select(0, row), column, values.narrow(0, done, count));
    }
  }
}

bool has_layout_of_file(const at::Tensor& tensor, DType file_dtype) {
  return tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         tensor.scalar_type() == to_torch(file_dtype);
}

}  // namespace

void stream_into(const StateReader& reader, const std::vector<StreamTarget>& targets) {
  std::unordered_map<const void*, int> users;
  for (const StreamTarget& target : targets) ++users[target.tensor.storage().data()];

  // Direct reads run in parallel, so tensors that share a storage go through the buffer, which keeps their
  // order.
  std::vector<std::size_t> direct;
  std::vector<std::byte*> addresses;
  std::vector<std::size_t> staged;
  std::vector<std::pair<at::Tensor, c10::ScalarType>> staged_tensors;
  c10::Device device = c10::kCPU;
  for (const auto& [slot, tensor] : targets) {
    const DType dtype = reader.streamable(slot)->dtype;
    if (has_layout_of_file(tensor, dtype) && users[tensor.storage().data()] == 1) {
      tensor.unsafeGetTensorImpl()->bump_version();  // Autograd must notice the write.
      direct.push_back(slot);
      addresses.push_back(static_cast<std::byte*>(tensor.mutable_data_ptr()));
    } else {
      staged.push_back(slot);
      staged_tensors.emplace_back(tensor.detach(), to_torch(dtype));
      if (!tensor.is_cpu()) device = tensor.device();
    }
  }
  reader.read(direct, addresses);
  if (staged.empty()) return;
  for_each_slice(reader.staged(staged), reader.document(), reader.storages(staged), device,
                 [&](const StagedReader::Slice& slice, const at::Tensor& bytes) {
                   const auto& [tensor, dtype] = staged_tensors[slice.blob];
                   copy_elements(tensor, static_cast<std::int64_t>(slice.offset / c10::elementSize(dtype)),
                                 bytes.view(dtype));
                 });
}

}  // namespace ferry::detail
