#include "inventory/size_walk.h"

#include <algorithm>
#include <bit>

#include "formats/large_bytes.h"
#include "formats/nested/archive.h"
#include "graph/numpy.h"
#include "graph/program.h"
#include "graph/selection.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

std::vector<Attachment> side_records(const Document& document) {
  std::vector<Attachment> records;
  if (!document.program) records = document.attachments;
  if (const Program* program = document.program.get()) {
    for (const ProgramRecord& record : program->records) {
      if (record.storage == kNoStorage && record.content != ProgramRecord::Content::values)
        records.push_back({record.name, record.blob});
    }
  }
  if (const Archive* archive = document.origin.archive.get()) {
    for (const Archive::Member& member : archive->members) {
      if (!member.is_checkpoint && member.blob.source) records.push_back({member.path, member.blob});
    }
  }
  return records;
}

}  // namespace

SizeWalk::SizeWalk(const Document& document, std::span<const std::string> selectors,
                   std::deque<std::string>& owned_text)
    : PathWalk(document, owned_text),
      walked_(document),
      selectors_(selectors),
      has_matched_(selectors.size()),
      is_counted_(document.graph.size()),
      last_use_(document.storages.size(), kNoEntry) {}

void SizeWalk::walk(bool must_match) {
  run(walked_.name);
  for (std::size_t i = 0; must_match && i < selectors_.size(); ++i) {
    if (!has_matched_[i])
      fail_no_match(Outline(walked_, {.selectors = {selectors_[i].text()}}), selectors_[i]);
  }
}

std::string SizeWalk::path() const {
  std::vector<const Segment*> upwards;
  for (std::size_t i = frames_.size(); i-- > 1;) upwards.push_back(&frames_[i].entry.segment);
  return path_text(upwards);
}

PathWalk::Expansion SizeWalk::expansion_of(NodeId node) {
  const bool is_numpy =
      graph().is(node, Kind::object) && (as_numpy_value(graph(), node) || as_numpy_type(graph(), node));
  return is_numpy ? Expansion::none : PathWalk::expansion_of(node);
}

void SizeWalk::enter(const Entry& entry, Expansion /*expansion*/, std::span<const NodeId> /*inlined*/) {
  Frame frame{.entry = entry, .id = next_id_++};
  const bool is_within = !frames_.empty() && frames_.back().is_selected;
  frame.is_selected = is_within || selectors_.size() == 0;
  if (selectors_.size() != 0) {
    frame.state = frames_.empty() ? selectors_.start() : selectors_.step(frames_.back().state, entry.segment);
    for (const std::size_t selector : selectors_.ending_at(frame.state))
      has_matched_[selector] = frame.is_selected = true;
  }
  frame.is_top = frame.is_selected && !is_within;
  frames_.push_back(std::move(frame));
  if (graph().is(entry.node, Kind::tensor) || graph().is(entry.node, Kind::storage)) {
    frames_.back().sizes.tensors = 1;
    for (const StorageId storage : storages_of(graph(), entry.node)) count_storage(storage);
  } else {
    frames_.back().sizes.other_nbytes = count_value(entry.node);
  }
  begin(frames_.back());
}

/// Sizes are added up towards the root. So a storage that an enclosing frame has seen is taken off there
/// again.
void SizeWalk::count_storage(StorageId storage) {
  const std::uint64_t size = walked_.storages[storage].blob.size();
  frames_.back().sizes.nbytes += size;
  const EntryId last = std::exchange(last_use_[storage], frames_.back().id);
  if (last != kNoEntry)
    std::prev(std::ranges::upper_bound(frames_, last, {}, &Frame::id))->sizes.nbytes -= size;
}

std::uint64_t SizeWalk::count_value(NodeId node) {
  switch (graph().kind(node)) {
    case Kind::none:
    case Kind::boolean: return 1;
    case Kind::integer: {
      const auto bits = static_cast<std::uint64_t>(graph().integer(node));
      return graph().integer(node) < 0
                 ? 4
                 : std::bit_ceil((64U - static_cast<unsigned>(std::countl_zero(bits)) + 7) / 8);
    }
    case Kind::real: return sizeof(double);
    default: break;
  }
  if (is_counted_[node]) return 0;
  is_counted_[node] = true;
  if (graph().kind(node) <= Kind::bytearray) return graph().bytes(node).size();
  if (graph().is(node, Kind::file)) return walked_.nested[graph().file(node).index].bytes->size();
  const std::optional<NumpyValue> array = as_numpy_value(graph(), node);
  return array ? count_value(array->data) : 0;
}

void SizeWalk::leave(EntryId /*id*/, EntryId /*end*/) {
  const Frame& frame = frames_.back();
  finish(frame);
  if (frames_.size() > 1) {
    SubtreeSizes& parent = frames_[frames_.size() - 2].sizes;
    parent.tensors += frame.sizes.tensors;
    parent.nbytes += frame.sizes.nbytes;
    if (!frame.entry.is_state_dict_metadata()) parent.other_nbytes += frame.sizes.other_nbytes;
    // The keys of plain data, such as a vocabulary, are data too.
    if (frame.entry.slot == Entry::Slot::value && frame.sizes.tensors == 0)
      parent.other_nbytes += count_value(graph().items(frame.entry.container)[frame.entry.position - 1]);
  }
  frames_.pop_back();
}

std::uint64_t side_data_size(const Document& document) {
  std::uint64_t size = 0;
  for (const auto& [key, value] : document.metadata) size += key.size() + value.size();
  for (const Attachment& record : side_records(document)) size += record.name.size() + record.blob.size();
  return size;
}

std::optional<Document> with_side_data(const Document& document) {
  if (side_data_size(document) == 0) return std::nullopt;
  Document copy;
  copy.name = document.name;
  copy.graph = document.graph.overlay();
  copy.root = document.root;
  copy.sections = document.sections;
  copy.storages = document.storages;
  copy.nested = document.nested;
  std::vector<NodeId> pairs;
  const auto add_section = [&](std::string_view name) {
    if (!pairs.empty())
      copy.sections.push_back({name, copy.graph.add_container(Kind::dict, std::exchange(pairs, {}))});
  };
  for (const auto& [key, value] : document.metadata)
    pairs.insert(pairs.end(), {copy.graph.add_string(key), copy.graph.add_string(value)});
  add_section("metadata");
  // Only the size of a record is ever asked for.
  for (const Attachment& record : side_records(document)) {
    if (!record.blob.source) continue;
    pairs.push_back(copy.graph.add_string(record.name));
    pairs.push_back(
        add_large_bytes(copy, slice_source(record.blob.source, record.blob.offset, record.blob.stored_size)));
  }
  add_section("records");
  return copy;
}

}  // namespace ferry::detail
