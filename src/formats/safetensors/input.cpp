#include "formats/safetensors/input.h"

#include <algorithm>
#include <unordered_map>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "base/little_endian.h"
#include "formats/safetensors/header.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kSizeField = sizeof(std::uint64_t);

std::string read_header(const Source& source) {
  const auto size = load_le<std::uint64_t>(read_string(source, 0, kSizeField).data());
  if (size > kMaxJsonBytes) {
    fail_limit(source.name(), text("its header has more than {}", counted(kMaxJsonBytes, "byte")));
  }
  if (size > source.size() - kSizeField) {
    fail_truncated(source.name(), text("it has {}, but its header alone needs {}", human_size(source.size()),
                                       human_size(size)));
  }
  return read_string(source, kSizeField, size);
}

/// Checks one entry of the header, and returns a tensor with its dtype and shape in PyTorch's terms.
Tensor describe(SafetensorsHeader::Tensor& entry, Document& document) {
  const auto malformed = [&](std::string_view what) {
    fail_damaged(document.name, text("its tensor {} {}", escaped(entry.name), what));
  };
  if (entry.dtype.empty() || !entry.has_shape || entry.offsets.size() != 2 ||
      entry.offsets[0] > entry.offsets[1]) {
    malformed("lacks a dtype, a shape or a range of data");
  }
  const std::optional<DType> dtype = find_dtype(&DTypeFacts::safetensors, entry.dtype);
  if (!dtype) {
    fail(ErrorKind::format,
         text("{} holds {} with the dtype {}, which PyTorch does not have.", document.name,
              escaped(entry.name), escaped(entry.dtype)),
         "If a newer PyTorch has added it, update tensorferry.");
  }
  if (dtype == DType::float4_e2m1fn_x2) {  // Safetensors counts values, and PyTorch counts pairs.
    if (entry.shape.empty() || entry.shape.back() % 2 != 0) malformed("has an odd number of 4-bit values");
    entry.shape.back() /= 2;
  }
  const auto bytes = static_cast<std::uint64_t>(entry.offsets[1] - entry.offsets[0]);
  if (!is_countable(entry.shape, *dtype) || element_count(entry.shape) * item_size(*dtype) != bytes) {
    malformed(text("has {}, which is not the size of {} {}", counted(bytes, "byte"), to_string(*dtype),
                   shape_text(entry.shape)));
  }
  return {.dtype = *dtype,
          .shape = document.graph.keep(entry.shape),
          .strides = document.graph.keep(contiguous_strides(entry.shape))};
}

void check_coverage(const SafetensorsHeader& header, std::uint64_t available, const std::string& file) {
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  ranges.reserve(header.tensors.size());
  for (const auto& entry : header.tensors) ranges.emplace_back(entry.offsets[0], entry.offsets[1]);
  std::ranges::sort(ranges);
  std::int64_t end = 0;
  for (const auto& [first, last] : ranges) {
    if (first != end) fail_damaged(file, "the data of its tensors overlaps or has gaps");
    end = last;
  }
  const auto needed = static_cast<std::uint64_t>(end);
  if (needed > available)
    fail_truncated(file, text("the last {} of its data are missing", counted(needed - available, "byte")));
  if (needed < available)
    fail_damaged(file, text("{} at its end belong to no tensor", counted(available - needed, "byte")));
}

std::vector<Tie> take_ties(Document& document) {
  const auto found =
      std::ranges::find_if(document.metadata, [](const auto& pair) { return pair.first == kTiesKey; });
  if (found == document.metadata.end()) return {};
  std::vector<Tie> ties = parse_ties(found->second, document.name);
  document.metadata.erase(found);
  return ties;
}

}  // namespace

bool looks_like_safetensors(std::string_view head) {
  return head.size() > kSizeField && head[kSizeField] == '{' &&
         load_le<std::uint64_t>(head.data()) >> 40U == 0;
}

void read_safetensors(const SourcePtr& source, Document& document) {
  const std::string json = read_header(*source);
  const std::uint64_t data_start = kSizeField + json.size();
  SafetensorsHeader header = parse_safetensors_header(json, document.name);
  document.format = Format::safetensors;
  document.metadata = std::move(header.metadata);

  std::unordered_map<std::string_view, Tensor> tensors;
  for (SafetensorsHeader::Tensor& entry : header.tensors) {
    Tensor tensor = describe(entry, document);
    tensor.storage = document.add_storage(
        {.blob = {.source = source,
                  .offset = data_start + static_cast<std::uint64_t>(entry.offsets[0]),
                  .stored_size = static_cast<std::uint64_t>(entry.offsets[1] - entry.offsets[0])}});
    if (!tensors.emplace(entry.name, tensor).second) {
      fail_damaged(document.name, text("it has two tensors named {}", escaped(entry.name)));
    }
  }
  check_coverage(header, source->size() - data_start, document.name);

  // Another tool may have rewritten the tensors and kept the metadata, so a tie can be out of date.
  const std::vector<Tie> ties = take_ties(document);
  Graph& graph = document.graph;
  std::vector<NodeId> pairs;
  const auto add = [&](std::string_view name) {
    pairs.insert(pairs.end(), {graph.add_string(name), graph.add_tensor(tensors.at(name))});
  };
  auto stored = header.tensors.begin();
  for (const Tie& tie : ties) {
    while (stored != header.tensors.end() && pairs.size() / 2 < tie.position) add((stored++)->name);
    const auto target = tensors.find(tie.target);
    if (target != tensors.end() && tensors.emplace(tie.name, target->second).second) add(tie.name);
  }
  while (stored != header.tensors.end()) add((stored++)->name);
  document.root = graph.add_container(Kind::dict, pairs);
}

}  // namespace ferry::detail
