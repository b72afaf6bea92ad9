#include "graph/tensor_values.h"

#include "graph/values.h"
#include "io/filters.h"
#include "io/sources/gather.h"

namespace ferry::detail {
namespace {

FilterPtr sign_filter(const Tensor& tensor) {
  if (!tensor.conjugate && !tensor.negative) return nullptr;
  return resolve_sign_filter(tensor.dtype, tensor.conjugate, tensor.negative);
}

}  // namespace

bool has_plain_values(const Tensor& tensor) {
  return (!tensor.conjugate && !tensor.negative) || sign_filter(tensor);
}

TensorValues row_major_values(const Document& document, const Tensor& tensor) {
  const std::uint64_t size = element_count(tensor.shape) * item_size(tensor.dtype);
  if (size == 0) return {};
  TensorValues values{document.storages[tensor.storage].blob};
  if (!is_contiguous(tensor) || size != values.blob.size()) {
    const GatherPiece piece{.in_offset = viewed_bytes(tensor).offset,
                            .item_size = item_size(tensor.dtype),
                            .shape = {tensor.shape.begin(), tensor.shape.end()},
                            .strides = {tensor.strides.begin(), tensor.strides.end()}};
    values = {{.source = gather_source(values.blob, {piece}, size), .stored_size = size}, true};
  }
  values.blob.filter = chain(values.blob.filter, sign_filter(tensor));
  return values;
}

}  // namespace ferry::detail
