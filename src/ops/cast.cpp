#include "ops/cast.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/fail.h"
#include "base/little_endian.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "io/filters.h"

namespace ferry::detail {
namespace {

/// The exponent's bits, which are all set in an infinity or a NaN.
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

/// A cast that notes whether it has made an infinity.
class WatchedCast final : public Filter {
 public:
  WatchedCast(DType from, DType to, std::shared_ptr<std::atomic<bool>> overflowed)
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
      chain(storage.blob.filter, std::make_shared<WatchedCast>(from, to, storage.overflowed));
}

/// Optimizers count steps in floats, which a narrow type would stop from counting.
bool is_step_counter(const Entry& entry, const Tensor& tensor) {
  const std::string_view name = entry.segment.text.substr(entry.segment.text.rfind('.') + 1);
  return element_count(tensor.shape) == 1 && (name == "step" || name == "global_step");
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
  bool is_wanted(NodeId node) const {
    return graph_.is(node, Kind::tensor) && is_castable(graph_.tensor(node).dtype) &&
           graph_.tensor(node).dtype != dtype_;
  }

  void choose(const Outline& outline) {
    std::vector<std::string> wrappers;
    for (EntryId id = 0; id < outline.size(); ++id) {
      const NodeId node = outline[id].node;
      if (!graph_.is(node, Kind::tensor)) continue;
      const Tensor& tensor = graph_.tensor(node);
      if (tensor.kind == TensorKind::wrapper) {  // Its class alone knows what its inner tensors have to be.
        if (is_wanted(node)) wrappers.push_back(outline.path(id));
        id = outline[id].end - 1;
      } else if (is_wanted(node) && !is_step_counter(outline[id], tensor)) {
        ++report_.cast_tensors;
        chosen_.insert(node);
        if (const std::vector<NodeId> parts = inner_tensors(graph_, node);
            !parts.empty() && is_wanted(parts.front()))
          chosen_.insert(parts.front());
      }
    }
    if (!wrappers.empty())
      report_.warnings.push_back(text("Wrapper subclasses are not cast: {}.", listed(wrappers)));
  }

  void cast(StorageId id, const std::vector<NodeId>& nodes) {
    const auto is_chosen = [&](NodeId node) { return chosen_.contains(node); };
    const DType from = is_chosen(nodes.front()) ? graph_.tensor(nodes.front()).dtype : dtype_;
    const auto is_alike = [&](NodeId node) { return is_chosen(node) && graph_.tensor(node).dtype == from; };
    if (std::ranges::all_of(nodes, is_alike) && document_.storages[id].blob.size() % item_size(from) == 0) {
      return cast_storage(document_.storages[id], from, dtype_);
    }
    // The storage is also seen as something that is not cast, so those that are get one of their own.
    std::map<DType, std::vector<NodeId>> groups;
    for (const NodeId node : nodes) {
      if (is_chosen(node)) groups[graph_.tensor(node).dtype].push_back(node);
    }
    for (const auto& [dtype, group] : groups) {
      if (group.size() > 1 && document_.storages[id].blob.size() % item_size(dtype) == 0) {
        cast_together(document_.storages[id], dtype, group);
      } else {
        for (const NodeId node : group) cast_alone(graph_.tensor(node));
      }
    }
  }

  /// They stay views of one another.
  void cast_together(Storage copy, DType from, const std::vector<NodeId>& nodes) {
    cast_storage(copy, from, dtype_);
    const StorageId id = document_.add_storage(std::move(copy));
    for (const NodeId node : nodes) graph_.tensor(node).storage = id;
  }

  void cast_alone(Tensor& tensor) {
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
  for (const auto& users : paths_using(Outline(document), storages))
    paths.insert(paths.end(), users.begin(), users.end());
  return {
      text("The cast overflowed: finite values of {} are now infinite. float16 ends at 65504, and bfloat16 "
           "and float32 near 3.4e38.",
           listed(paths, 10))};
}

}  // namespace ferry::detail
