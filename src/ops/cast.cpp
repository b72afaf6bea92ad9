#include "ops/cast.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/fail.h"
#include "base/little_endian.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "inventory/roles.h"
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

class Caster {
 public:
  Caster(Document& document, DType dtype, EditReport& report)
      : document_(document), graph_(document.graph), dtype_(dtype), report_(report) {}

  void run(const Outline& outline) {
    choose(outline);
    std::map<StorageId, std::vector<NodeId>> users;
    for (const NodeId node : reachable_nodes(document_)) {
      if (const StorageId id = own_storage(graph_, node); id != kNoStorage) users[id].push_back(node);
    }
    for (const auto& [id, nodes] : users) cast(id, nodes);
    for (const NodeId node : chosen_) graph_.tensor(node).dtype = dtype_;
  }

 private:
  bool needs_cast(NodeId node) const {
    return graph_.is(node, Kind::tensor) && is_castable(graph_.tensor(node).dtype) &&
           graph_.tensor(node).dtype != dtype_;
  }

  void choose(const Outline& outline) {
    const std::vector<bool> is_bookkeeping = tensors_that_keep_dtype(outline);
    std::vector<std::string> wrappers;
    for (EntryId id = 0; id < outline.size(); ++id) {
      const NodeId node = outline[id].node;
      if (!graph_.is(node, Kind::tensor)) continue;
      const Tensor& tensor = graph_.tensor(node);
      if (tensor.kind == TensorKind::wrapper) {  // Only its class knows which dtypes its inner tensors need.
        if (needs_cast(node)) wrappers.push_back(outline.path(id));
        id = outline[id].end - 1;
      } else if (needs_cast(node) && !is_bookkeeping[node]) {
        ++report_.cast_tensors;
        chosen_.insert(node);
        if (const std::vector<NodeId> parts = inner_tensors(graph_, node);
            !parts.empty() && needs_cast(parts.front()))
          chosen_.insert(parts.front());
      }
    }
    if (!wrappers.empty())
      report_.warnings.push_back(text("Wrapper subclasses are not cast: {}.", listed(wrappers)));
  }

  void cast(StorageId id, const std::vector<NodeId>& nodes) {
    const auto is_chosen = [&](NodeId node) { return chosen_.contains(node); };
    const DType from = is_chosen(nodes.front()) ? graph_.tensor(nodes.front()).dtype : dtype_;
    const auto is_cast_alike = [&](NodeId node) {
      return is_chosen(node) && graph_.tensor(node).dtype == from;
    };
    if (std::ranges::all_of(nodes, is_cast_alike) &&
        document_.storages[id].blob.size() % item_size(from) == 0) {
      return cast_storage(document_.storages[id], from, dtype_);
    }
    // The storage has users that are not cast, or that have different dtypes, so the cast ones get a copy.
    std::map<DType, std::vector<NodeId>> groups;
    for (const NodeId node : nodes) {
      if (is_chosen(node)) groups[graph_.tensor(node).dtype].push_back(node);
    }
    for (const auto& [dtype, group] : groups) {
      if (group.size() > 1 && document_.storages[id].blob.size() % item_size(dtype) == 0) {
        cast_shared_copy(document_.storages[id], dtype, group);
      } else {
        for (const NodeId node : group) cast_own_copy(graph_.tensor(node));
      }
    }
  }

  /// Gives the tensors one cast copy of their storage, so that they stay views of one another.
  void cast_shared_copy(Storage copy, DType from, const std::vector<NodeId>& nodes) {
    cast_storage(copy, from, dtype_);
    const StorageId id = document_.add_storage(std::move(copy));
    for (const NodeId node : nodes) graph_.tensor(node).storage = id;
  }

  void cast_own_copy(Tensor& tensor) {
    Storage own = document_.storages[tensor.storage];
    own.blob = row_major_values(document_, tensor).blob;
    own.gathered_from = tensor.storage;
    cast_storage(own, tensor.dtype, dtype_);
    tensor.storage = document_.add_storage(std::move(own));
    tensor.offset = 0;
    tensor.strides = graph_.keep(contiguous_strides(tensor.shape));
    tensor.negative = false;
  }

  Document& document_;
  Graph& graph_;
  DType dtype_;
  EditReport& report_;
  std::unordered_set<NodeId> chosen_;
};

}  // namespace

void require_castable(DType dtype) {
  if (!is_castable(dtype))
    fail(ErrorKind::argument, text("floats cannot be cast to {}.", to_string(dtype)),
         "Choose float64, float32, float16 or bfloat16.");
}

void cast_floats(Document& document, const Outline& outline, DType dtype, EditReport& report) {
  Caster(document, dtype, report).run(outline);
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
