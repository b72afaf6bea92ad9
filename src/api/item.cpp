#include "tensorferry/item.h"

#include <algorithm>
#include <array>

#include "api/checkpoint_state.h"
#include "base/big_integer.h"
#include "base/fail.h"
#include "graph/selection.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "ops/verify.h"

namespace ferry {

using detail::EntryId;
using detail::Kind;
using detail::text;

/// Gives one call of an item its part of the document, and keeps edits away meanwhile.
class Item::Access {
 public:
  explicit Access(const Item& item) : item_(item), reading_(*item.state_) {
    if (item.revision_ == item.state_->revision()) return;
    detail::fail(ErrorKind::argument,
                 text("{} has been edited since this item was looked up.", document().name),
                 "Look it up again.");
  }

  [[nodiscard]] const detail::Document& document() const { return reading_.document(); }
  [[nodiscard]] const detail::Graph& graph() const { return document().graph; }
  [[nodiscard]] const detail::Outline& outline() const { return item_.state_->outline(); }
  [[nodiscard]] const detail::Entry& entry() const { return outline()[item_.entry_]; }
  [[nodiscard]] detail::NodeId node() const { return entry().node; }

  /// Returns the entry under which the outline lists the contents of `id`.
  [[nodiscard]] EntryId expanded(EntryId id) const {
    const EntryId first = outline()[id].same_as;
    return first == detail::kNoEntry ? id : first;
  }

  /// Follows `path` as far as it leads. Returns that entry, and the number of segments that were followed.
  [[nodiscard]] std::pair<EntryId, std::size_t> follow(const detail::Selector& path) const {
    if (path.has_wildcards()) {
      detail::fail(
          ErrorKind::argument,
          text("'{}' has a wildcard, but must name one item.", detail::escaped(path.text())),
          "Give one path, with \"quotes\" around a key that holds *. The inventory takes selectors.");
    }
    EntryId current = item_.entry_;
    std::size_t position = 0;
    for (; position < path.size(); ++position) {
      const std::optional<EntryId> child = item_.state_->find_child(expanded(current), path, position);
      if (!child) break;
      current = *child;
    }
    return {current, position};
  }

  [[nodiscard]] ItemKind kind() const { return detail::item_kind(graph(), node()); }

  /// Fails unless the item is of one of the `kinds`, the first of which the caller asked for.
  void expect(std::initializer_list<ItemKind> kinds) const {
    if (std::ranges::count(kinds, kind()) > 0) return;
    refuse(ErrorKind::mismatch,
           text("is of the kind {} ({}), not {}", to_string(kind()), detail::type_name(graph(), node()),
                to_string(*kinds.begin())),
           "Check the item's kind before you read it.");
  }

  [[noreturn]] void refuse(ErrorKind error, std::string_view problem, std::string_view remedy) const {
    detail::fail(error, text("{} of {} {}.", outline().path(item_.entry_), document().name, problem), remedy);
  }

  /// Describes a bare storage as the one-dimensional tensor of all its elements.
  [[nodiscard]] TensorInfo tensor() const {
    expect({ItemKind::tensor});
    TensorInfo info{.device = detail::device_of(document(), node()),
                    .nbytes = detail::value_bytes(document(), node())};
    if (const detail::StorageId id = detail::own_storage(graph(), node()); id != detail::kNoStorage) {
      info.storage = id;
      info.storage_nbytes = document().storages[id].blob.size();
    }
    if (graph().is(node(), Kind::storage)) {
      info.kind = TensorKind::storage;
      info.dtype = graph().storage(node()).dtype.value_or(DType::uint8);
      info.shape = {static_cast<std::int64_t>(info.nbytes / item_size(info.dtype))};
      info.strides = {1};
      return info;
    }
    const detail::Tensor& stored = graph().tensor(node());
    info.kind = stored.kind;
    info.dtype = stored.dtype;
    info.shape.assign(stored.shape.begin(), stored.shape.end());
    info.strides.assign(stored.strides.begin(), stored.strides.end());
    info.offset = stored.offset;
    return info;
  }

  /// As tensor(), but fails for a tensor whose values are not simply the elements of one storage.
  [[nodiscard]] TensorInfo dense_tensor() const {
    TensorInfo info = tensor();
    if (info.kind == TensorKind::dense || info.kind == TensorKind::storage) return info;
    refuse(ErrorKind::unsupported,
           text("is a {} tensor, which has no plain array of values", to_string(info.kind)),
           info.kind == TensorKind::meta      ? "Use a checkpoint that was saved with its values."
           : info.kind == TensorKind::wrapper ? "Read the tensors among its children."
                                              : "Load it with ferry.load, which needs PyTorch.");
  }

  /// Reads `values`, which come from `storage`, and verifies whatever they are made from.
  void read(detail::StorageId storage, const detail::TensorValues& values, std::span<std::byte> out) const {
    if (out.size() != values.blob.size()) {
      refuse(ErrorKind::argument,
             text("needs a buffer of {}, not of {}", detail::counted(values.blob.size(), "byte"),
                  detail::counted(out.size(), "byte")),
             "Take the size from the item's tensor description.");
    }
    if (out.empty()) return;
    std::vector<detail::StorageId> read_in_part = detail::gathered_inputs(document(), storage);
    if (values.in_part) read_in_part.push_back(storage);
    item_.state_->verify_once(read_in_part);
    std::byte* const destination = out.data();
    detail::read_storages(document(), {&storage, 1}, {&values.blob, 1}, {&destination, 1}, {});
  }

 private:
  const Item& item_;
  detail::CheckpointState::Reading reading_;
};

std::string_view to_string(ItemKind kind) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"none", "boolean", "integer", "real", "string", "bytes", "device",
                                       "list", "dict", "tensor", "object"});
  return kNames.at(static_cast<std::size_t>(kind));
}

Item::Item(std::shared_ptr<const detail::CheckpointState> state, std::uint64_t revision, std::uint32_t entry)
    : state_(std::move(state)), revision_(revision), entry_(entry) {}

ItemKind Item::kind() const { return Access(*this).kind(); }

std::string Item::type_name() const {
  const Access access(*this);
  return detail::type_name(access.graph(), access.node());
}

std::string Item::path() const { return Access(*this).outline().path(entry_); }
std::string Item::key() const { return Access(*this).entry().segment.plain(); }

std::optional<std::int64_t> Item::index() const {
  const detail::Segment segment = Access(*this).entry().segment;
  return segment.type == detail::Segment::Type::index && segment.text.empty() ? std::optional(segment.number)
                                                                              : std::nullopt;
}

Item Item::operator[](std::string_view path) const {
  const Access access(*this);
  const detail::Selector selector(path);
  const auto [reached, followed] = access.follow(selector);
  if (followed == selector.size()) return {state_, revision_, reached};
  const detail::Outline& outline = access.outline();
  const std::string whole = entry_ == 0 ? std::string(path) : text("{}/{}", outline.path(entry_), path);
  std::vector<std::string> candidates;
  for (const EntryId child : outline.children(access.expanded(reached)))
    candidates.push_back(outline.path(child));
  if (candidates.empty() && reached != 0) candidates.push_back(outline.path(reached));
  detail::fail_no_match(access.document().name, detail::Selector(whole), candidates);
}

bool Item::contains(std::string_view path) const {
  const detail::Selector selector(path);
  return Access(*this).follow(selector).second == selector.size();
}

std::vector<Item> Item::children() const {
  const Access access(*this);
  const detail::Outline& outline = access.outline();
  const bool is_dict = access.kind() == ItemKind::dict;
  std::vector<Item> items;
  for (const EntryId child : outline.children(access.expanded(entry_))) {
    if (!is_dict || !outline[child].is_state_dict_metadata()) items.push_back({state_, revision_, child});
  }
  return items;
}

std::optional<std::string> Item::same_as() const {
  const Access access(*this);
  const EntryId first = access.expanded(entry_);
  return first == entry_ ? std::nullopt : std::optional(access.outline().path(first));
}

bool Item::boolean() const {
  const Access access(*this);
  access.expect({ItemKind::boolean});
  return access.node() == detail::Graph::kTrue;
}

std::int64_t Item::integer() const {
  const Access access(*this);
  access.expect({ItemKind::integer});
  if (access.graph().is(access.node(), Kind::big_integer))
    access.refuse(ErrorKind::unsupported, "is an integer of more than 64 bits",
                  "Read its digits with string().");
  return access.graph().integer(access.node());
}

double Item::real() const {
  const Access access(*this);
  access.expect({ItemKind::real, ItemKind::integer});
  return access.kind() == ItemKind::real ? access.graph().real(access.node())
                                         : static_cast<double>(integer());
}

std::string Item::string() const {
  const Access access(*this);
  access.expect({ItemKind::string, ItemKind::bytes, ItemKind::integer});
  const detail::Graph& graph = access.graph();
  if (graph.is(access.node(), Kind::integer)) return std::to_string(graph.integer(access.node()));
  if (graph.is(access.node(), Kind::file)) {
    const detail::SourcePtr bytes = detail::bytes_source(access.document(), access.node());
    return detail::read_string(*bytes, 0, bytes->size());
  }
  if (!graph.is(access.node(), Kind::big_integer)) return std::string(graph.bytes(access.node()));
  if (std::optional<std::string> digits = detail::big_integer_to_decimal(graph.bytes(access.node())))
    return *digits;
  access.refuse(ErrorKind::limit, "is an integer of thousands of digits",
                "Load it with ferry.load, which needs PyTorch.");
}

Device Item::device() const {
  const Access access(*this);
  access.expect({ItemKind::device});
  return detail::as_device(access.graph(), access.node()).value_or(Device());
}

TensorInfo Item::tensor() const { return Access(*this).tensor(); }

void Item::read(std::span<std::byte> out) const {
  const Access access(*this);
  const TensorInfo info = access.dense_tensor();
  if (info.kind == TensorKind::storage) return read_storage(out);
  const detail::Tensor& stored = access.graph().tensor(access.node());
  if (!detail::has_plain_values(stored)) {
    access.refuse(ErrorKind::unsupported,
                  text("is a lazy negation, which {} does not allow", to_string(info.dtype)),
                  "Load it with ferry.load, which needs PyTorch.");
  }
  access.read(stored.storage, detail::row_major_values(access.document(), stored), out);
}

std::vector<std::byte> Item::read() const {
  std::vector<std::byte> bytes(Access(*this).dense_tensor().nbytes);
  read(bytes);
  return bytes;
}

void Item::read_storage(std::span<std::byte> out) const {
  const Access access(*this);
  const detail::Graph& graph = access.graph();
  if (access.dense_tensor().kind == TensorKind::dense &&
      (graph.tensor(access.node()).conjugate || graph.tensor(access.node()).negative)) {
    access.refuse(ErrorKind::unsupported,
                  "is a lazy conjugate or negation, so its storage does not hold its values",
                  "Use read(), which applies the signs.");
  }
  const detail::StorageId storage = detail::own_storage(graph, access.node());
  access.read(storage, {access.document().storages[storage].blob}, out);
}

}  // namespace ferry
