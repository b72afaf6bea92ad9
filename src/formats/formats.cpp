#include "formats/formats.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/index_name.h"
#include "formats/not_a_checkpoint.h"
#include "formats/safetensors/input.h"
#include "formats/safetensors/output.h"
#include "formats/sharded/dcp_input.h"
#include "formats/sharded/hf_input.h"
#include "formats/sharded/index_json.h"
#include "formats/torch/legacy_input.h"
#include "formats/torch/pickle_input.h"
#include "formats/torch/zip_input.h"
#include "formats/torch/zip_output.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kHeadBytes = 512;

struct FormatReader {
  bool (*recognises)(std::string_view head);
  void (*read)(const SourcePtr& source, Document& document);
};

// Safetensors starts with a number, whose bytes can look like any signature, so it is tried first.
constexpr auto kReaders = std::to_array<FormatReader>({
    {looks_like_safetensors, read_safetensors},
    {looks_like_zip, read_torch_zip},
    {looks_like_legacy, read_torch_legacy},
    {looks_like_pickle, read_plain_pickle},
});

void require_rewritable(const Document& document) {
  if (document.format == Format::torchscript) {
    fail(ErrorKind::unsupported,
         text("{} is a TorchScript archive, which can be listed but not rewritten: its code may name devices "
              "too.",
              document.name),
         "Use torch.jit.load(file, map_location=...), then torch.jit.save.");
  }
  if (document.trailing_bytes > 0) {
    fail(ErrorKind::unsupported,
         text("{} holds {} besides this checkpoint, perhaps a second save to the same file. Rewriting would "
              "lose that.",
              document.name, counted(document.trailing_bytes, "byte")),
         "With ferry.load or torch.load, load each save in turn from one open file, and save each to a file "
         "of its own.");
  }
}

/// Extends `plan.read_in_part` with the storages that the output gathers pieces from, and removes duplicates.
void add_gathered_inputs(const Document& document, OutputPlan& plan) {
  std::vector<StorageId>& inputs = plan.read_in_part;
  for (const StorageId id : plan.blob_storages)
    std::ranges::copy(gathered_inputs(document, id), std::back_inserter(inputs));
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
}

std::string head_of(const Source& source) {
  return read_string(source, 0, std::min(source.size(), kHeadBytes));
}

void read_file(const SourcePtr& source, Document& document) {
  const std::string head = head_of(*source);
  const auto* reader =
      std::ranges::find_if(kReaders, [&](const FormatReader& row) { return row.recognises(head); });
  if (reader == kReaders.end()) fail_unrecognised(*source, head);
  reader->read(source, document);
}

/// Returns the file that lists a folder's shards. Like transformers, it prefers the index of safetensors.
std::filesystem::path listing_in(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (fs::exists(folder / kDcpMetadata, ignored)) return folder / kDcpMetadata;
  std::vector<std::string> indices;
  for (fs::directory_iterator entry(folder, ignored); entry != fs::directory_iterator();
       entry.increment(ignored)) {
    if (names_an_index(entry->path())) indices.push_back(entry->path().filename().string());
  }
  if (indices.empty()) fail_folder(folder);
  if (indices.size() == 1) return folder / indices.front();
  if (std::ranges::count(indices, "model.safetensors.index.json") > 0)
    return folder / "model.safetensors.index.json";
  std::ranges::sort(indices);
  fail(ErrorKind::format,
       text("{} holds several checkpoints: {}.", escaped(folder.string()), escaped(listed(indices))),
       "Name one of them.");
}

/// Removes the items whose name an earlier one has, since shards repeat each other's metadata.
template <typename Item>
void keep_first_of_each(std::vector<Item>& items, std::string Item::*name) {
  std::set<std::string> seen;
  std::erase_if(items, [&](const Item& item) { return !seen.insert(item.*name).second; });
}

Document empty_document_for(const SourcePtr& source) {
  Document document;
  document.name = source->name();
  document.file_size = source->size();
  document.inputs = {source};
  return document;
}

}  // namespace

Document open_document(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path file = std::filesystem::is_directory(path, ignored) ? listing_in(path) : path;
  const SourcePtr source = open_file(file);
  Document document = empty_document_for(source);
  if (file.filename() == kDcpMetadata) {
    document.name = escaped(path.string());
    read_dcp(file, *source, document);
  } else if (looks_like_json(head_of(*source))) {
    read_hf_index(file, *source, document);
  } else {
    read_file(source, document);
    return document;
  }
  keep_first_of_each(document.metadata, &decltype(document.metadata)::value_type::first);
  keep_first_of_each(document.attachments, &Attachment::name);
  return document;
}

Document open_document(const SourcePtr& source) {
  Document document = empty_document_for(source);
  read_file(source, document);
  return document;
}

NodeId read_part(const SourcePtr& source, Document& document) {
  // The readers describe a whole file, so the part is read under its own name and then merged.
  Document part = empty_document_for(source);
  part.graph = std::move(document.graph);
  part.storages = std::move(document.storages);
  read_file(source, part);
  if (part.format == Format::torchscript || part.trailing_bytes > 0)
    fail_damaged(part.name, "it is not one saved object, as a shard is");
  document.graph = std::move(part.graph);
  document.storages = std::move(part.storages);
  document.has_checksums = document.has_checksums && part.has_checksums;
  std::ranges::move(part.metadata, std::back_inserter(document.metadata));
  std::ranges::move(part.attachments, std::back_inserter(document.attachments));
  return part.root;
}

OutputPlan plan_output(const Document& document, OutputFormat format) {
  require_rewritable(document);
  OutputPlan plan =
      format == OutputFormat::safetensors ? plan_safetensors(document) : plan_torch_zip(document);
  add_gathered_inputs(document, plan);
  return plan;
}

OutputFormat format_for_name(const std::filesystem::path& path) {
  return lowercase(path.filename().string()).ends_with(".safetensors") ? OutputFormat::safetensors
                                                                       : OutputFormat::torch;
}

}  // namespace ferry::detail
