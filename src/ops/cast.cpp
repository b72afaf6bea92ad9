#include "ops/cast.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "base/little_endian.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "io/filters.h"

namespace ferry::detail {
namespace {

/// Returns the mask of the exponent bits, which are all set in an infinity or a NaN.
std::uint64_t exponent_mask(DType dtype) {
  switch (dtype) {
    case DType::float64: return 0x7FF0000000000000;
    case DType::float32: return 0x7F800000;
    case DType::bfloat16: return 0x7F80;
    default: return 0x7C00;
  }
}

template <typename Bits>
std::size_t count_not_finite(const std::byte* values, std::size_t count, std::uint64_t mask) {
  const auto exponent = static_cast<Bits>(mask);
  std::size_t found = 0;
  for (std::size_t i = 0; i < count; ++i)
    found += (load_le<Bits>(values + i * sizeof(Bits)) & exponent) == exponent ? 1U : 0U;
  return found;
}

std::size_t count_not_finite(DType dtype, const std::byte* values, std::size_t count) {
  const std::size_t size = item_size(dtype);
  const auto counter = size == 2   ? count_not_finite<std::uint16_t>
                       : size == 4 ? count_not_finite<std::uint32_t>
                                   : count_not_finite<std::uint64_t>;
  return counter(values, count, exponent_mask(dtype));
}

/// A cast that records whether it has turned a finite value into an infinity.
class OverflowCheckedCast final : public Filter {
 public:
  OverflowCheckedCast(DType from, DType to, std::shared_ptr<std::atomic<bool>> overflowed)
      : Filter(item_size(from), item_size(to)),
        from_(from),
        to_(to),
        cast_(cast_filter(from, to)),
        overflowed_(std::move(overflowed)) {}

  void apply(const std::byte* in, std::byte* out, std::size_t count) const override {
    cast_->apply(in, out, count);
    if (item_size(to_) > item_size(from_) || *overflowed_) return;
    const std::size_t after = count_not_finite(to_, out, count);
    if (after > 0 && after > count_not_finite(from_, in, count)) *overflowed_ = true;
  }

 private:
  DType from_;
  DType to_;
  FilterPtr cast_;
  std::shared_ptr<std::atomic<bool>> overflowed_;
};

void cast_storage(Storage& storage, DType from, DType to) {
  if (!storage.overflowed) storage.overflowed = std::make_shared<std::atomic<bool>>(false);
  storage.blob.filter =
      chain(storage.blob.filter, std::make_shared<OverflowCheckedCast>(from, to, storage.overflowed));
}

/// Gives the tensors one cast copy of their storage, so that they stay views of one another.
void cast_shared_copy(Document& document, const std::vector<NodeId>& nodes, DType to) {
  const Tensor& first = document.graph.tensor(nodes.front());
  Storage copy = document.storages[first.storage];
  cast_storage(copy, first.dtype, to);
  const StorageId id = document.add_storage(std::move(copy));
  for (const NodeId node : nodes) document.graph.tensor(node).storage = id;
}

void cast_own_copy(Document& document, Tensor& tensor, DType to) {
  Storage own = document.storages[tensor.storage];
  own.blob = row_major_values(document, tensor).blob;
  own.gathered_from = tensor.storage;
  cast_storage(own, tensor.dtype, to);
  tensor.storage = document.add_storage(std::move(own));
  tensor.offset = 0;
  tensor.strides = document.graph.keep(contiguous_strides(tensor.shape));
  tensor.negative = false;
}

/// Casts those of the users of a storage that are among the targets. Returns true if that parts them.
bool cast_users(Document& document, StorageId id, const std::vector<NodeId>& users,
                const CastTargets& targets) {
  std::map<std::pair<DType, DType>, std::vector<NodeId>> groups;
  for (const NodeId node : users) {
    if (targets.contains(node)) groups[{document.graph.tensor(node).dtype, targets.at(node)}].push_back(node);
  }
  for (const auto& [dtypes, group] : groups) {
    const auto [from, to] = dtypes;
    const bool has_whole_elements = document.storages[id].blob.size() % item_size(from) == 0;
    if (group.size() == users.size() && has_whole_elements) {
      cast_storage(document.storages[id], from, to);
      return false;
    }
    // The storage has users that are not cast, or that have different dtypes, so the cast ones get a copy.
    if (group.size() > 1 && has_whole_elements) {
      cast_shared_copy(document, group, to);
    } else {
      for (const NodeId node : group) cast_own_copy(document, document.graph.tensor(node), to);
    }
  }
  return !groups.empty() && users.size() > 1;
}

}  // namespace

void require_castable(DType dtype) {
  if (!is_castable(dtype))
    fail(ErrorKind::argument, text("floats cannot be cast to {}.", to_string(dtype)),
         "Choose float64, float32, float16 or bfloat16.");
}

std::size_t cast_floats(Document& document, const CastTargets& targets) {
  std::map<StorageId, std::vector<NodeId>> users;
  for (const NodeId node : reachable_nodes(document)) {
    if (const StorageId id = own_storage(document.graph, node); id != kNoStorage) users[id].push_back(node);
  }
  std::size_t parted = 0;
  for (const auto& [id, nodes] : users) parted += cast_users(document, id, nodes, targets) ? 1U : 0U;
  for (const auto& [node, dtype] : targets) document.graph.tensor(node).dtype = dtype;
  return parted;
}

std::vector<std::string> overflow_warnings(const Document& document) {
  const auto has_overflowed = [](const Storage& storage) {
    return storage.overflowed && *storage.overflowed;
  };
  if (std::ranges::none_of(document.storages, has_overflowed)) return {};
  std::vector<StorageId> storages = used_storages(document);
  std::erase_if(storages, [&](StorageId id) { return !has_overflowed(document.storages[id]); });
  std::vector<std::string> paths;
  for (const auto& users : paths_using(Outline(document, {}), storages))
    paths.insert(paths.end(), users.begin(), users.end());
  return {
      text("The cast overflowed: finite values of {} are now infinite. float16 ends at 65504, and bfloat16 "
           "and float32 near 3.4e38.",
           listed(paths, 10))};
}

}  // namespace ferry::detail
