#include "formats/safetensors/output.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "base/little_endian.h"
#include "base/unexamined.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/input.h"
#include "graph/outline.h"
#include "graph/rank_parts.h"
#include "graph/tensor_values.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

struct Stored {
  std::string_view name;
  const Tensor* tensor;
  std::uint64_t offset = 0;

  [[nodiscard]] std::uint64_t size() const { return element_count(tensor->shape) * item_size(tensor->dtype); }
};

/// Returns why safetensors cannot hold an item of the root dict, or an empty string if it can.
std::string why_unstorable(const Graph& graph, const Entry& entry) {
  const Segment& key = entry.segment;
  if (key.type != Segment::Type::name || !is_utf8(key.text)) return "its key is not a string";
  if (key.text == "__metadata__") return "the name is reserved";
  if (!graph.is(entry.node, Kind::tensor) || graph.tensor(entry.node).kind != TensorKind::dense) {
    return type_name(graph, entry.node);
  }
  const Tensor& tensor = graph.tensor(entry.node);

  if (facts(tensor.dtype).safetensors.empty() ||
      (tensor.dtype == DType::float4_e2m1fn_x2 && tensor.shape.empty()) || !has_plain_values(tensor)) {
    return std::string(to_string(tensor.dtype));
  }
  return {};
}

/// Returns the path of the mapping that directly holds the most tensor bytes, if that is not the root.
std::optional<std::string> likely_weights(const Outline& outline) {
  std::map<EntryId, std::uint64_t> bytes;
  for (EntryId id = 1; id < outline.size(); ++id) {
    if (outline.is_tensor(id) && outline[id].slot == Entry::Slot::value) {
      bytes[outline[id].parent] += value_bytes(outline.document(), outline[id].node);
    }
  }
  const auto most = std::ranges::max_element(bytes, {}, [](const auto& pair) { return pair.second; });
  return most == bytes.end() || most->first == 0 ? std::nullopt : std::optional(outline.path(most->first));
}

[[noreturn]] void fail_unstorable(const Outline& outline, const std::vector<std::string>& what) {
  if (const std::vector<std::string> partial = partial_tensors(outline.document()); !partial.empty()) {
    fail(ErrorKind::unsupported,
         text("safetensors cannot store shards, and {}.", rank_part_clause(outline.document().name, partial)),
         "To save the whole state, call tensorferry.distributed.save on every rank.");
  }
  const std::optional<std::string> weights = likely_weights(outline);
  fail(ErrorKind::unsupported,
       text("safetensors holds only a flat dict of dense tensors, so it cannot store {} of {}.", listed(what),
            outline.document().name),
       weights
           ? text("Choose the weights with --root {} (in a program, edit the root or save that dict), or "
                  "write a torch file.",
                  *weights)
           : "Choose a dict of tensors with --root, leave the rest out with --drop, or write a torch file.");
}

/// Returns the tensors of the root dict. Throws for any other item, and for tensors held anywhere else. Warns
/// about attributes and zip records, which the output loses.
std::vector<Stored> collect(const Outline& outline, OutputPlan& plan) {
  const Document& document = outline.document();
  const Graph& graph = document.graph;
  if (graph.is(document.root, Kind::object) &&
      graph.find(graph.object(document.root).state, "_parameters") != kNoNode) {
    fail(
        ErrorKind::unsupported,
        text("safetensors holds only a flat dict of dense tensors, but {} is a whole module.", document.name),
        "Save the module's state_dict(), or write a torch file.");
  }
  if (graph.mapping(document.root) == kNoNode &&
      !graph.is_call(document.root, "collections", "OrderedDict")) {
    fail_unstorable(outline, {text("the root ({})", type_name(graph, document.root))});
  }
  std::vector<Stored> tensors;
  std::vector<std::string> refused;
  std::vector<std::string> unrecorded;
  for (const EntryId id : outline.children(0)) {
    const Entry& entry = outline[id];
    const bool is_item = entry.slot == Entry::Slot::value;
    bool holds_tensor = false;
    for (EntryId inner = is_item ? id + 1 : id; inner < entry.end; ++inner)
      holds_tensor |= outline.is_tensor(inner);
    std::string why = is_item ? why_unstorable(graph, entry) : "";
    if (why.empty() && holds_tensor) why = "it holds further tensors";
    if (!why.empty()) {
      refused.push_back(text("{} ({})", outline.path(id), why));
    } else if (is_item) {
      const Tensor& tensor = graph.tensor(entry.node);
      tensors.push_back({entry.segment.text, &tensor});
      if (tensor.state != kNoNode)
        unrecorded.push_back(text("the class and attributes of {}", outline.path(id)));
      // Every state dict has `_metadata` and loads without it, so losing it gets no warning.
    } else if (!entry.segment.is_name("_metadata")) {
      unrecorded.push_back(outline.path(id));
    }
  }
  if (!refused.empty()) fail_unstorable(outline, refused);
  for (const Attachment& attachment : document.attachments)
    unrecorded.push_back("the record " + escaped(attachment.name));
  if (!unrecorded.empty())
    plan.warnings.push_back(text("Safetensors does not record {}.", listed(unrecorded)));
  return tensors;
}

/// Removes each tensor that is the same view as an earlier one, and returns those ties.
std::vector<Tie> take_ties(std::vector<Stored>& tensors) {
  using Sizes = std::vector<std::int64_t>;
  std::map<std::tuple<StorageId, std::int64_t, DType, bool, bool, Sizes, Sizes>, std::string_view>
      first_names;
  std::vector<Tie> ties;
  std::vector<Stored> distinct;
  for (const Stored& stored : tensors) {
    const Tensor& t = *stored.tensor;
    const auto [first, added] = first_names.try_emplace(
        {t.storage, t.offset, t.dtype, t.conjugate, t.negative, Sizes(t.shape.begin(), t.shape.end()),
         Sizes(t.strides.begin(), t.strides.end())},
        stored.name);
    if (added || stored.size() == 0) {
      distinct.push_back(stored);
    } else {
      ties.push_back({std::string(stored.name), std::string(first->second), distinct.size() + ties.size()});
    }
  }
  tensors = std::move(distinct);
  return ties;
}

void warn_of_ties(const std::vector<Tie>& ties, OutputPlan& plan) {
  if (ties.empty()) return;
  std::vector<std::string> names;
  names.reserve(ties.size());
  for (const Tie& tie : ties)
    names.push_back(text("{} (tied to {})", escaped(tie.name), escaped(tie.target)));
  plan.warnings.push_back(
      text("Safetensors stores a tied tensor once. tensorferry restores the tie, but other readers will not "
           "see {}. For a reader that needs every key, add --untie (after a save from Python, run ferry edit "
           "with it, or pass untie to Checkpoint's edit).",
           listed(names)));
}

std::string header_json(const Document& document, const std::vector<Stored>& tensors,
                        const std::vector<Tie>& ties) {
  auto metadata = document.metadata;
  // transformers refuses a file that has no "format" key.
  if (std::ranges::none_of(metadata, [](const auto& pair) { return pair.first == "format"; })) {
    metadata.emplace_back("format", "pt");
  }
  if (!ties.empty()) metadata.emplace_back(kTiesKey, ties_json(ties));
  std::string json = R"({"__metadata__":{)";
  for (const auto& [key, value] : metadata) json += text("{}:{},", json_string(key), json_string(value));
  json.back() = '}';
  for (const Stored& stored : tensors) {
    std::vector<std::int64_t> shape(stored.tensor->shape.begin(), stored.tensor->shape.end());
    if (stored.tensor->dtype == DType::float4_e2m1fn_x2)
      shape.back() = multiply_add(shape.back(), 2).value_or(0);
    json += text(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", json_string(stored.name),
                 facts(stored.tensor->dtype).safetensors, shape_text(shape), stored.offset,
                 stored.offset + stored.size());
  }
  json += '}';
  json.append((0 - json.size()) % sizeof(std::uint64_t), ' ');
  if (json.size() > kMaxJsonBytes) {
    fail(ErrorKind::limit,
         text("the names of the tensors of {} need a safetensors header of more than {}.", document.name,
              human_size(kMaxJsonBytes)),
         "Write a torch file.");
  }
  return json;
}

void add_values(const Document& document, const Stored& stored, OutputPlan& plan) {
  TensorValues values = row_major_values(document, *stored.tensor);
  if (values.in_part) plan.read_in_part.push_back(stored.tensor->storage);
  plan.layout.add_blob(std::move(values.blob));
  plan.blob_storages.push_back(stored.tensor->storage);
}

}  // namespace

OutputPlan plan_safetensors(const Document& document) {
  OutputPlan plan;
  const Outline outline(document);
  std::vector<Stored> tensors = collect(outline, plan);
  const std::vector<Tie> ties = take_ties(tensors);
  warn_of_ties(ties, plan);
  for (const Tie& tie : ties) plan.keys_left_out.insert(tie.name);

  // The header keeps the keys' order. The data has the widest dtypes first, which aligns every tensor.
  std::vector<Stored*> by_width;
  by_width.reserve(tensors.size());
  for (Stored& stored : tensors) by_width.push_back(&stored);
  std::ranges::stable_sort(by_width, std::greater(),
                           [](const Stored* stored) { return item_size(stored->tensor->dtype); });
  std::uint64_t end = 0;
  for (Stored* stored : by_width) {
    stored->offset = end;
    end += stored->size();
    if (end >> 62U != 0) fail_limit(document.name, "its views expand to more than a file can hold");
  }

  const std::string json = header_json(document, tensors, ties);
  std::string size;
  append_le<std::uint64_t>(size, json.size());
  plan.layout.add_bytes(size);
  plan.layout.add_bytes(json);
  for (const Stored* stored : by_width) add_values(document, *stored, plan);
  return plan;
}

}  // namespace ferry::detail
