#include "graph/tensor_values.h"

#include "base/dtype_table.h"
#include "graph/values.h"
#include "io/filters.h"
#include "io/sources/gather.h"

namespace ferry::detail {
namespace {

FilterPtr sign_filter(const Tensor& tensor) {
  if (!tensor.conjugate && !tensor.negative) return nullptr;
  return resolve_sign_filter(tensor.dtype, tensor.conjugate, tensor.negative);
}

/// Returns true if requests are expensive, and parts of the blob are plain ranges of its source. Neighbouring
/// views, such as those of one flat parameter, are then read together.
bool can_share_requests(const Blob& blob) {
  return blob.source && blob.source->access() == Source::Access::bulk && !blob.filter &&
         blob.framing == nullptr;
}

}  // namespace

bool has_plain_values(const Tensor& tensor) {
  return (!tensor.conjugate && !tensor.negative) || sign_filter(tensor);
}

TensorValues row_major_values(const Document& document, const Tensor& tensor) {
  const std::uint64_t size = element_count(tensor.shape) * item_size(tensor.dtype);
  if (size == 0) return {};
  TensorValues values{document.storages[tensor.storage].blob};
  const bool is_part = size != values.blob.size();
  if (is_part && is_contiguous(tensor) && can_share_requests(values.blob)) {
    const std::uint64_t offset = values.blob.offset + viewed_bytes(tensor).offset;
    values = {{.source = values.blob.source, .offset = offset, .stored_size = size}, true};
  } else if (is_part || !is_contiguous(tensor)) {
    const GatherPiece piece{.in_offset = viewed_bytes(tensor).offset,
                            .item_size = item_size(tensor.dtype),
                            .shape = {tensor.shape.begin(), tensor.shape.end()},
                            .strides = {tensor.strides.begin(), tensor.strides.end()}};
    values = {{.source = gather_source(values.blob, {piece}, size), .stored_size = size}, true};
  }
  values.blob.filter = chain(values.blob.filter, sign_filter(tensor));
  return values;
}

Blob numpy_blob(const Document& document, const NumpyValue& value) {
  Blob blob = whole_blob(bytes_source(document, value.data));
  const std::size_t word = facts(value.type.dtype.value_or(DType::uint8)).word_size();
  if (value.type.big_endian && word > 1) blob.filter = byte_swap_filter(word);
  return blob;
}

}  // namespace ferry::detail
