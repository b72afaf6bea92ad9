#include "codec/pickle_builtins.h"

#include <bit>
#include <functional>
#include <vector>

#include "codec/pickle_text.h"

namespace ferry::detail {
namespace {

bool is_sequence(const Graph& graph, NodeId node) {
  return graph.is(node, Kind::list) || graph.is(node, Kind::tuple);
}

NodeId fold_bytes(Graph& graph, Kind kind, std::span<const NodeId> args, std::uint64_t& copied) {
  if (args.empty()) return graph.add_bytes(kind, {});
  if (graph.is(args[0], Kind::file) && args.size() == 1) {
    FileRef file = graph.file(args[0]);
    file.is_bytearray = kind == Kind::bytearray;
    return file.is_bytearray == graph.file(args[0]).is_bytearray ? args[0] : graph.add_file(file);
  }
  if (args.size() == 1 && graph.is(args[0], Kind::bytes)) {
    copied += graph.bytes(args[0]).size();
    return graph.add_bytes(kind, graph.bytes(args[0]));
  }
  if (args.size() != 2 || !graph.is(args[0], Kind::string)) return kNoNode;
  if (!graph.is_string(args[1], "latin1") && !graph.is_string(args[1], "latin-1")) return kNoNode;
  copied += graph.bytes(args[0]).size();
  const std::optional<std::string> bytes = utf8_to_latin1(graph.bytes(args[0]));
  return bytes ? graph.add_bytes(kind, *bytes) : kNoNode;
}

NodeId fold_set(Graph& graph, Kind kind, std::span<const NodeId> args, std::uint64_t& copied) {
  if (args.empty()) return graph.add_container(kind);
  if (args.size() != 1 || !is_sequence(graph, args[0])) return kNoNode;
  copied += graph.items(args[0]).size_bytes();
  return graph.add_container(kind, graph.items(args[0]));
}

/// Python 2 pickles an OrderedDict as a call whose argument is a list of pairs.
NodeId fold_ordered_dict(Graph& graph, NodeId callable, NodeId pairs, std::uint64_t& copied) {
  if (!is_sequence(graph, pairs)) return kNoNode;
  copied += 2 * graph.items(pairs).size_bytes();
  std::vector<NodeId> flat;
  for (const NodeId pair : graph.items(pairs)) {
    if (!is_sequence(graph, pair) || graph.items(pair).size() != 2) return kNoNode;
    flat.insert(flat.end(), graph.items(pair).begin(), graph.items(pair).end());
  }
  const NodeId dict = flat.empty() ? kNoNode : graph.add_container(Kind::dict, flat);
  return graph.add_object({.callable = callable, .args = Graph::kEmptyTuple, .pairs = dict});
}

bool is_text(Kind kind) { return kind == Kind::string || kind == Kind::old_string; }

bool has_byte_value(Kind kind) { return is_text(kind) || kind == Kind::big_integer; }

bool same_key(const Graph& graph, NodeId a, NodeId b) {
  const Kind kind = graph.kind(a);
  if (a == b) return true;
  if (is_text(kind) ? !is_text(graph.kind(b)) : kind != graph.kind(b)) return false;
  if (has_byte_value(kind)) return graph.bytes(a) == graph.bytes(b);
  return kind == Kind::integer && graph.integer(a) == graph.integer(b);
}

std::size_t hash_key(const Graph& graph, NodeId key) {
  const std::hash<std::string_view> hash;
  if (has_byte_value(graph.kind(key))) return hash(graph.bytes(key));
  const std::int64_t number = graph.is(key, Kind::integer) ? graph.integer(key) : key;
  return hash({reinterpret_cast<const char*>(&number), sizeof number});
}

}  // namespace

NodeId fold_builtin_call(Graph& graph, NodeId callable, NodeId args, std::uint64_t& copied) {
  const std::span<const NodeId> values = graph.items(args);
  if (values.size() > 2) return kNoNode;
  if (graph.is_global(callable, "collections", "OrderedDict")) {
    return values.size() == 1 ? fold_ordered_dict(graph, callable, values[0], copied) : kNoNode;
  }
  if (graph.is_global(callable, "_codecs", "encode") && values.size() == 2) {
    return fold_bytes(graph, Kind::bytes, values, copied);
  }
  if (graph.is_global(callable, "builtins", "bytes")) return fold_bytes(graph, Kind::bytes, values, copied);
  if (graph.is_global(callable, "builtins", "bytearray"))
    return fold_bytes(graph, Kind::bytearray, values, copied);
  if (graph.is_global(callable, "builtins", "set")) return fold_set(graph, Kind::set, values, copied);
  if (graph.is_global(callable, "builtins", "frozenset"))
    return fold_set(graph, Kind::frozenset, values, copied);
  return kNoNode;
}

void merge_repeated_keys(Graph& graph, NodeId dict) {
  const std::span<NodeId> pairs = graph.items(dict);
  if (pairs.size() <= 2) return;
  // This is an open-addressing hash table that is at most half full. A slot holds the position in `pairs` of
  // a value that is kept, or 0 if it is empty.
  std::vector<std::uint32_t> slots(std::bit_ceil(pairs.size()));
  const std::size_t mask = slots.size() - 1;
  std::uint32_t kept = 0;
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    std::size_t slot = hash_key(graph, pairs[i]) & mask;
    while (slots[slot] != 0 && !same_key(graph, pairs[slots[slot] - 1], pairs[i])) slot = (slot + 1) & mask;
    if (slots[slot] == 0) {
      pairs[kept] = pairs[i];
      slots[slot] = kept + 1;
      kept += 2;
    }
    pairs[slots[slot]] = pairs[i + 1];
  }
  graph.truncate(dict, kept);
}

}  // namespace ferry::detail
