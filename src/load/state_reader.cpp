#include "load/state_reader.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/fail.h"
#include "graph/tensor_values.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

/// Returns the root's keys that are among `names`, each followed by its value.
std::vector<NodeId> pairs_named(const Document& document, std::span<const std::string> names) {
  std::vector<NodeId> pairs;
  if (names.empty()) return pairs;
  const std::unordered_set<std::string_view> wanted(names.begin(), names.end());
  const Graph& graph = document.graph;
  const std::span<const NodeId> all = graph.items(graph.mapping(document.root));
  for (std::size_t i = 0; i < all.size(); i += 2) {
    if (graph.is(all[i], Kind::string) && wanted.contains(graph.bytes(all[i])))
      pairs.insert(pairs.end(), {all[i], all[i + 1]});
  }
  return pairs;
}

}  // namespace

std::vector<os::FileStamp> input_stamps(const Document& document) {
  std::vector<os::FileStamp> stamps;
  for (const SourcePtr& input : document.inputs) {
    if (input->file() != nullptr) stamps.push_back(os::stamp(*input->file(), input->name()));
  }
  return stamps;
}

void require_same_stamps(const Document& document, const std::vector<os::FileStamp>& stamps) {
  if (input_stamps(document) == stamps) return;
  fail(ErrorKind::damaged,
       text("{} was written to while it was being loaded. The module may be partly loaded.", document.name),
       "Wait until the other program has finished, then load it again.");
}

StateReader::StateReader(Document& document, std::vector<StateSlot> slots, bool strict,
                         const StateOrigin& origin, ApiLanguage language)
    : document_(&document),
      slots_(std::move(slots)),
      match_(match_state(document, slots_, strict, origin, language)),
      stamps_(input_stamps(document)),
      is_unverified_(slots_.size()) {}

const Tensor* StateReader::streamable(std::size_t index) const {
  if (!document_->graph.is(match_.values.at(index), Kind::tensor)) return nullptr;
  const Tensor& value = tensor(index);
  return value.kind == TensorKind::dense && has_plain_values(value) ? &value : nullptr;
}

std::vector<StorageId> StateReader::storages(Indices indices) const {
  std::vector<StorageId> ids;
  for (const std::size_t i : indices) ids.push_back(tensor(i).storage);
  return ids;
}

void StateReader::verify(Indices indices, const Progress& progress) const {
  std::vector<StorageId> ids = storages(indices);
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  require_intact(*document_, ids, progress);
}

void StateReader::verify_on_reading(Indices indices, const Progress& progress) {
  std::vector<std::size_t> views;
  for (const std::size_t i : indices) {
    is_unverified_.at(i) = row_major_values(*document_, tensor(i)).blob.crc.has_value();
    if (!is_unverified_[i]) views.push_back(i);
  }
  verify(views, progress);
}

void StateReader::read(Indices indices, std::span<std::byte* const> destinations,
                       const Progress& progress) const {
  read_storages(*document_, storages(indices), blobs(indices), destinations, {.progress = progress});
}

StagedReader StateReader::staged(Indices indices) const {
  return {blobs(indices), std::ranges::any_of(indices, [&](std::size_t i) { return is_unverified_.at(i); })};
}

void StateReader::require_unchanged_input() const { require_same_stamps(*document_, stamps_); }

void StateReader::narrow(Indices indices, std::span<const std::string> unexpected) {
  Graph& graph = document_->graph;
  std::vector<NodeId> pairs = pairs_named(*document_, unexpected);
  for (const std::size_t i : indices)
    pairs.insert(pairs.end(), {graph.add_string(slots_.at(i).key), match_.values.at(i)});
  std::vector<NodeId> state;
  const NodeId attributes =
      graph.is(document_->root, Kind::object) ? graph.object(document_->root).state : kNoNode;
  if (const NodeId metadata = graph.find(attributes, "_metadata"); metadata != kNoNode)
    state = {graph.add_string("_metadata"), metadata};
  document_->root = graph.add_object({.callable = graph.add_global("collections", "OrderedDict"),
                                      .args = Graph::kEmptyTuple,
                                      .pairs = graph.add_container(Kind::dict, pairs),
                                      .state = graph.add_container(Kind::dict, state)});
}

std::vector<Blob> StateReader::blobs(Indices indices) const {
  std::vector<Blob> values;
  for (const std::size_t i : indices) {
    values.push_back(row_major_values(*document_, tensor(i)).blob);
    if (!is_unverified_[i]) values.back().crc.reset();
  }
  return values;
}

}  // namespace ferry::detail
