#include "tensorferry/builder.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>
#include <tuple>
#include <variant>

#include "api/checkpoint_state.h"
#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "graph/values.h"

namespace ferry {
namespace detail {
namespace {

/// One segment of a path: a string key, or an integer key or position.
using BuilderKey = std::variant<std::string, std::int64_t>;

[[noreturn]] void fail_to_add(std::string_view path, std::string_view problem, std::string_view remedy) {
  fail(ErrorKind::argument, text("'{}' cannot be added to the checkpoint: {}.", escaped(path), problem),
       remedy);
}

std::vector<BuilderKey> parse_keys(std::string_view path) {
  const Selector selector(path);
  constexpr std::string_view kRemedy =
      "Join UTF-8 keys with /, and put \"quotes\" around a key that holds / * < or =.";
  if (selector.size() == 0 || selector.has_wildcards())
    fail_to_add(path, "it is not the path of one value", kRemedy);
  if (selector.size() >= kMaxNesting) fail_to_add(path, "it is nested too deeply", "Use fewer segments.");
  std::vector<BuilderKey> keys;
  for (std::size_t position = 0; position < selector.size(); ++position) {
    const std::string& plain = selector.plain(position);
    std::int64_t number = 0;
    const bool is_number =
        std::from_chars(plain.data(), plain.data() + plain.size(), number).ec == std::errc();
    if (is_number && selector.names(position, Segment::index(number))) {
      keys.emplace_back(number);
    } else if (selector.literal(position) && is_utf8(plain)) {
      keys.emplace_back(plain);
    } else {
      fail_to_add(path, "one of its segments is neither text nor an integer", kRemedy);
    }
  }
  return keys;
}

/// Returns the number of bytes that a view with these strides reaches, or nothing if that overflows.
std::optional<std::int64_t> bytes_reached(const TensorData& data, Dims strides) {
  if (element_count(data.shape) == 0) return 0;
  std::optional<std::int64_t> end = multiply_add(data.offset, 1, 1);
  for (std::size_t i = 0; i < strides.size() && end; ++i)
    end = multiply_add(data.shape[i] - 1, strides[i], *end);
  return end ? multiply_add(*end, static_cast<std::int64_t>(item_size(data.dtype))) : std::nullopt;
}

/// Returns the tensor's strides, once it has checked that its description is sound and fits its bytes.
std::vector<std::int64_t> checked_strides(std::string_view path, const TensorData& data) {
  if (facts(data.dtype).family == Family::quantized)
    fail_to_add(path, "a quantized tensor needs a quantizer",
                "Add its integers and its scales as plain tensors.");
  if (data.device.type().empty() || !is_utf8(data.device.str()))
    fail_to_add(path, "its device has no name", "Give it one such as cpu.");
  if (data.device.is_meta()) fail_to_add(path, "a tensor on meta has no data", "Give it another device.");
  const auto is_negative = [](std::int64_t number) { return number < 0; };
  if (data.shape.size() > kMaxDimensions || std::ranges::any_of(data.shape, is_negative) ||
      !is_countable(data.shape, data.dtype))
    fail_to_add(path, "its shape is negative or too large", "Correct the shape.");
  const bool row_major = data.strides.empty();
  if (data.offset < 0 || std::ranges::any_of(data.strides, is_negative) ||
      (!row_major && data.strides.size() != data.shape.size()))
    fail_to_add(path, "its strides or its offset do not suit its shape",
                "Give one stride per dimension, in elements, and nothing negative.");

  std::vector<std::int64_t> strides = row_major ? contiguous_strides(data.shape) : data.strides;
  const std::optional<std::int64_t> needed = bytes_reached(data, strides);
  const std::int64_t given = std::ssize(data.bytes);
  const bool must_fill = row_major && data.offset == 0;
  if (!needed || *needed > given || (must_fill && *needed != given) ||
      data.bytes.size() % item_size(data.dtype) != 0) {
    fail_to_add(path,
                text("{} {} does not fit its {}", to_string(data.dtype), shape_text(data.shape),
                     counted(data.bytes.size(), "byte")),
                "Check the dtype and the shape. For a view of a larger buffer, give its strides.");
  }
  return strides;
}

}  // namespace
}  // namespace detail

using detail::Graph;
using detail::Kind;
using detail::NodeId;

class CheckpointBuilder::Tree {
 public:
  Tree() {
    document.name = "the new checkpoint";
    document.format = detail::Format::in_memory;
    document.root = document.graph.add_container(Kind::dict);
  }

  /// Calls `make` for the value only once the path is known to be free.
  void add(std::string_view path, const std::function<NodeId(Graph&)>& make) {
    const std::vector<detail::BuilderKey> keys = detail::parse_keys(path);
    Graph& graph = document.graph;
    NodeId parent = document.root;
    std::size_t depth = 0;
    for (; depth < keys.size() && children_.contains({parent, keys[depth]}); ++depth)
      parent = children_.at({parent, keys[depth]});
    check_free(path, parent, std::span(keys).subspan(depth));

    const NodeId value = make(graph);
    for (; depth < keys.size(); ++depth) {
      const bool is_last = depth + 1 == keys.size();
      const NodeId child =
          is_last ? value : graph.add_container(is_text(keys[depth + 1]) ? Kind::dict : Kind::list);
      append(parent, keys[depth], child);
      parent = child;
    }
  }

  detail::StorageId storage_for(const TensorData& data) {
    const auto [found, is_new] = storages_.try_emplace({data.bytes.data(), data.bytes.size(), data.device});
    if (is_new || data.bytes.empty()) {
      found->second =
          document.add_storage({.blob = {.source = detail::memory_source(document.name, data.bytes, owners_),
                                         .stored_size = data.bytes.size()},
                                .device = data.device});
    }
    if (data.owner) owners_->push_back(data.owner);
    return found->second;
  }

  detail::Document document;

 private:
  static bool is_text(const detail::BuilderKey& key) { return std::holds_alternative<std::string>(key); }

  /// `rest` are the keys below `parent` that do not exist yet.
  void check_free(std::string_view path, NodeId parent, std::span<const detail::BuilderKey> rest) const {
    const Graph& graph = document.graph;
    if (rest.empty() || (!graph.is(parent, Kind::dict) && !graph.is(parent, Kind::list)))
      detail::fail_to_add(path, "another value is in its place", "Choose another path.");
    const bool in_order = (graph.is(parent, Kind::dict) ||
                           rest.front() == detail::BuilderKey(std::ssize(graph.items(parent)))) &&
                          std::ranges::all_of(rest.subspan(1), [](const auto& key) {
                            return is_text(key) || std::get<std::int64_t>(key) == 0;
                          });
    if (in_order) return;
    detail::fail_to_add(
        path, "a list has to be filled in order, from position 0",
        "Add the earlier positions first. For a dict with integer keys, call add_dict() first.");
  }

  void append(NodeId parent, const detail::BuilderKey& key, NodeId child) {
    Graph& graph = document.graph;
    std::vector<NodeId> items{child};
    if (graph.is(parent, Kind::dict))
      items.insert(items.begin(), is_text(key) ? graph.add_string(std::get<std::string>(key))
                                               : graph.add_integer(std::get<std::int64_t>(key)));
    graph.append(parent, items);
    children_[{parent, key}] = child;
  }

  std::map<std::pair<NodeId, detail::BuilderKey>, NodeId> children_;
  std::map<std::tuple<const std::byte*, std::size_t, Device>, detail::StorageId> storages_;
  std::shared_ptr<std::vector<std::shared_ptr<const void>>> owners_ =
      std::make_shared<std::vector<std::shared_ptr<const void>>>();
};

CheckpointBuilder::CheckpointBuilder() : tree_(std::make_unique<Tree>()) {}
CheckpointBuilder::CheckpointBuilder(CheckpointBuilder&&) noexcept = default;
CheckpointBuilder& CheckpointBuilder::operator=(CheckpointBuilder&&) noexcept = default;
CheckpointBuilder::~CheckpointBuilder() = default;

void CheckpointBuilder::add_tensor(std::string_view path, const TensorData& tensor) {
  const std::vector<std::int64_t> strides = detail::checked_strides(path, tensor);
  tree_->add(path, [&](Graph& graph) {
    return graph.add_tensor({.dtype = tensor.dtype,
                             .shape = graph.keep(tensor.shape),
                             .strides = graph.keep(strides),
                             .offset = detail::element_count(tensor.shape) == 0 ? 0 : tensor.offset,
                             .storage = tree_->storage_for(tensor)});
  });
}

void CheckpointBuilder::add_none(std::string_view path) {
  tree_->add(path, [](Graph& /*graph*/) { return Graph::kNone; });
}

void CheckpointBuilder::add_boolean(std::string_view path, bool value) {
  tree_->add(path, [value](Graph& /*graph*/) { return value ? Graph::kTrue : Graph::kFalse; });
}

void CheckpointBuilder::add_integer(std::string_view path, std::int64_t value) {
  tree_->add(path, [value](Graph& graph) { return graph.add_integer(value); });
}

void CheckpointBuilder::add_real(std::string_view path, double value) {
  tree_->add(path, [value](Graph& graph) { return graph.add_real(value); });
}

void CheckpointBuilder::add_string(std::string_view path, std::string_view utf8) {
  if (!detail::is_utf8(utf8))
    detail::fail_to_add(path, "its text is not UTF-8", "Add other bytes as a uint8 tensor.");
  tree_->add(path, [utf8](Graph& graph) { return graph.add_string(utf8); });
}

void CheckpointBuilder::add_list(std::string_view path) {
  tree_->add(path, [](Graph& graph) { return graph.add_container(Kind::list); });
}

void CheckpointBuilder::add_dict(std::string_view path) {
  tree_->add(path, [](Graph& graph) { return graph.add_container(Kind::dict); });
}

Checkpoint CheckpointBuilder::build() {
  return detail::CheckpointState::wrap(std::move(std::exchange(tree_, std::make_unique<Tree>())->document));
}

}  // namespace ferry
