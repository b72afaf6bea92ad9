#include "formats/torch/arguments.h"

#include <algorithm>
#include <array>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "graph/values.h"

namespace ferry::detail {

Arguments::Arguments(Document& document, std::string_view function, NodeId tuple)
    : document_(document), function_(function), tuple_(tuple) {
  if (!graph().is(tuple, Kind::tuple)) malformed();
}

void Arguments::malformed() const {
  fail_damaged(document_.name,
               text("it describes a tensor with arguments that {} does not take", escaped(function_)));
}

void Arguments::expect(std::size_t fewest, std::size_t most) const {
  if (size() < fewest || size() > most) malformed();
}

NodeId Arguments::node(std::size_t index) const {
  if (index >= size()) malformed();
  return graph().items(tuple_)[index];
}

NodeId Arguments::node(std::size_t index, Kind kind) const {
  if (!graph().is(node(index), kind)) malformed();
  return node(index);
}

bool Arguments::flag(std::size_t index) const {
  const Kind kind = graph().is(node(index), Kind::integer) ? Kind::integer : Kind::boolean;
  return graph().integer(node(index, kind)) != 0;
}

std::int64_t Arguments::count(std::size_t index) const {
  const std::int64_t value = graph().integer(node(index, Kind::integer));
  if (value < 0) malformed();
  return value;
}

Dims Arguments::dims(std::size_t index) const {
  NodeId sequence = node(index);
  if (graph().is_call(sequence, "torch", "Size")) {
    const std::span<const NodeId> args = graph().items(graph().object(sequence).args);
    sequence = args.empty() ? Graph::kEmptyTuple : args.front();
  }
  if (!graph().is(sequence, Kind::tuple) && !graph().is(sequence, Kind::list)) malformed();
  const std::span<const NodeId> items = graph().items(sequence);
  if (items.size() > kMaxDimensions) {
    fail_limit(document_.name, text("a tensor has more than {} dimensions", kMaxDimensions));
  }
  std::array<std::int64_t, kMaxDimensions> values;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::ranges::transform(items, values.begin(), [this](NodeId item) {
    if (!graph().is(item, Kind::integer) || graph().integer(item) < 0) malformed();
    return graph().integer(item);
  });
  return graph().keep(std::span(values).first(items.size()));
}

DType Arguments::dtype(std::size_t index) const {
  const NodeId global = node(index, Kind::global);
  if (const auto found = find_dtype(&DTypeFacts::name, graph().global_name(global))) return *found;
  fail(ErrorKind::format,
       text("{} holds a tensor of the unknown dtype {}.", document_.name, class_name(graph(), global)),
       "If a newer PyTorch wrote it, update tensorferry.");
}

}  // namespace ferry::detail
