#include "formats/torch/byte_order.h"

#include "base/dtype_table.h"
#include "base/fail.h"
#include "graph/values.h"
#include "io/filters.h"

namespace ferry::detail {

void read_as_big_endian(Document& document, StorageId id, DType dtype) {
  Blob& blob = document.storages[id].blob;
  const std::size_t word = facts(dtype).word_size();
  if (word == 1 || (blob.filter && blob.filter->in_unit() == word)) return;
  if (blob.filter || blob.stored_size % word != 0) {
    fail(ErrorKind::format,
         text("{} is big-endian, and views one storage with elements of different sizes.", document.name),
         "Load it on a big-endian host, clone those tensors and save it again.");
  }
  blob.filter = byte_swap_filter(word);
}

void assume_big_endian(Document& document) {
  const Graph& graph = document.graph;
  for (const NodeId node : reachable_nodes(document, Reach::own_file)) {
    const StorageId id = own_storage(graph, node);
    if (id == kNoStorage || !document.storages[id].lacks_byte_order) continue;
    read_as_big_endian(document, id,
                       graph.is(node, Kind::tensor) ? graph.tensor(node).dtype
                                                    : graph.storage(node).dtype.value_or(DType::uint8));
  }
}

}  // namespace ferry::detail
