#include "formats/formats.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/limits.h"
#include "base/paths.h"
#include "codec/tar_reader.h"
#include "formats/folders/folder_input.h"
#include "formats/nested/archive_input.h"
#include "formats/nested/nested_input.h"
#include "formats/not_a_checkpoint.h"
#include "formats/program/program_output.h"
#include "formats/safetensors/input.h"
#include "formats/safetensors/output.h"
#include "formats/sharded/dcp_input.h"
#include "formats/sharded/hf_input.h"
#include "formats/sharded/index_json.h"
#include "formats/torch/legacy_input.h"
#include "formats/torch/pickle_input.h"
#include "formats/torch/pickle_output.h"
#include "formats/torch/zip_input.h"
#include "formats/torch/zip_output.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kHeadBytes = 512;

struct FormatReader {
  bool (*recognises)(std::string_view head);
  void (*read)(const SourcePtr& source, Document& document);
};

/// Only when a zip file is no checkpoint itself is its directory read again, to see what else it is.
void read_any_zip(const SourcePtr& source, Document& document) {
  try {
    read_torch_zip(source, document);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::io || !read_other_zip(source, document)) throw;
  }
}

bool looks_compressed(std::string_view head) { return compression_of(head) != Compression::none; }

// Safetensors starts with a number, whose bytes can look like any signature, so it is tried first.
constexpr auto kReaders = std::to_array<FormatReader>({
    {looks_like_safetensors, read_safetensors},
    {looks_like_zip, read_any_zip},
    {looks_like_legacy, read_torch_legacy},
    {looks_like_tar, read_tar},
    {looks_like_pickle, read_plain_pickle},
    {looks_compressed, read_compressed},
});

void require_rewritable(const Document& document) {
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

const FormatReader* reader_for(std::string_view head) {
  const auto* reader =
      std::ranges::find_if(kReaders, [&](const FormatReader& row) { return row.recognises(head); });
  return reader == kReaders.end() ? nullptr : reader;
}

/// Exchanges what the parts of one document share.
void swap_shared_state(Document& a, Document& b) noexcept {
  std::swap(a.graph, b.graph);
  std::swap(a.storages, b.storages);
  std::swap(a.nested, b.nested);
  std::swap(a.nesting, b.nesting);
}

/// Removes the items whose name an earlier one has, since shards repeat each other's metadata.
template <typename Item>
void keep_first_of_each(std::vector<Item>& items, std::string Item::*name) {
  std::set<std::string> seen;
  std::erase_if(items, [&](const Item& item) { return !seen.insert(item.*name).second; });
}

void describe_input(const SourcePtr& source, std::string name, Document& document) {
  document.name = std::move(name);
  document.file_size = source->size();
  document.inputs = {source};
}

}  // namespace

bool is_known_format(std::string_view head) { return reader_for(head) != nullptr; }

void read_file(const SourcePtr& source, std::string name, Document& document) {
  describe_input(source, std::move(name), document);
  const std::string head = head_of(*source);
  const FormatReader* reader = reader_for(head);
  if (reader == nullptr) fail_unrecognised(*source, head);
  if (document.nesting.depth++ > kMaxFileDepth)
    fail_limit(document.name, text("it lies more than {} files deep", kMaxFileDepth));
  const auto first = static_cast<NodeId>(document.graph.size());
  reader->read(source, document);
  // The files in an archive or a compressed file have been through this function themselves. A program's
  // bytes values are never written again, so they stay closed.
  if (!document.program && !document.origin.archive && document.origin.compression == Compression::none)
    open_nested_files(document, first);
  --document.nesting.depth;
}

void read_path(const std::filesystem::path& path, Document& document, const FilePool* pool) {
  const SourcePtr source = pool != nullptr ? pool->open(path) : open_file(path);
  if (names_dcp_listing(path)) {
    describe_input(source, document.name.empty() ? source->name() : document.name, document);
    read_dcp(path, *source, document);
  } else if (looks_like_json(head_of(*source))) {
    describe_input(source, source->name(), document);
    read_hf_index(path, *source, document);
  } else {
    read_file(source, source->name(), document);
    document.origin.file = absolute_path(path);
    return warn_if_partitioned(path, document);
  }
  keep_first_of_each(document.metadata, &decltype(document.metadata)::value_type::first);
  keep_first_of_each(document.attachments, &Attachment::name);
}

Document open_document(const std::filesystem::path& path) {
  Document document;
  file_kind(path) == FileKind::folder ? read_folder(path, document) : read_path(path, document);
  report_unopened_files(document);
  return document;
}

Document open_document(const SourcePtr& source) {
  Document document;
  read_file(source, source->name(), document);
  report_unopened_files(document);
  return document;
}

Document read_within(Document& outer, const std::function<void(Document&)>& read) {
  Document part;
  const std::size_t storages = outer.storages.size();
  const std::uint64_t depth = outer.nesting.depth;
  const std::uint64_t compressed_size = outer.nesting.compressed_size;
  swap_shared_state(outer, part);
  try {
    read(part);
  } catch (...) {
    swap_shared_state(outer, part);
    outer.storages.resize(storages);
    outer.nesting.depth = depth;
    outer.nesting.compressed_size = compressed_size;
    throw;
  }
  swap_shared_state(outer, part);
  return part;
}

NodeId read_part(const SourcePtr& source, Document& document) {
  Document part = read_within(document, [&](Document& inner) { read_file(source, source->name(), inner); });
  if (part.program || part.origin.archive || part.trailing_bytes > 0) {
    fail(ErrorKind::format, text("{} is not one saved object, as a shard has to be.", part.name),
         "Open that file on its own.");
  }
  document.has_checksums = document.has_checksums && part.has_checksums;
  document.vocabulary.merge(part.vocabulary);
  std::ranges::move(part.metadata, std::back_inserter(document.metadata));
  std::ranges::move(part.attachments, std::back_inserter(document.attachments));
  return part.root;
}

OutputPlan plan_output(const Document& document, OutputFormat format, Reflinks reflinks) {
  require_rewritable(document);
  if (document.program) return plan_program(document, format);
  OutputPlan plan = format == OutputFormat::safetensors ? plan_safetensors(document)
                    : format == OutputFormat::torch
                        ? plan_torch_zip(document, reflinks)
                        : plan_plain_pickle(document, format == OutputFormat::joblib);
  add_gathered_inputs(document, plan);
  return plan;
}

OutputFormat format_for_name(const std::filesystem::path& path) {
  return lowercase(path.filename().string()).ends_with(".safetensors") ? OutputFormat::safetensors
                                                                       : OutputFormat::torch;
}

OutputFormat own_format(const Document& document) {
  switch (document.format) {
    case Format::safetensors: return OutputFormat::safetensors;
    case Format::pickle: return OutputFormat::pickle;
    case Format::joblib: return OutputFormat::joblib;
    default: return OutputFormat::torch;
  }
}

OutputFormat default_format(const Document& document, const std::filesystem::path& path) {
  const bool unpacks = document.origin.compression == Compression::gzip && path.extension() == ".gz";
  const std::filesystem::path name = unpacks ? path.stem() : path;
  const std::string ending = lowercase(name.extension().string());
  // Without an array in it, a joblib file is a plain pickle, and only its name tells.
  const bool is_joblib =
      document.format == Format::joblib || (document.format == Format::pickle && ending == ".joblib");
  const bool asks_for_torch =
      (ending == ".pt" || ending == ".pth" || ending == ".ckpt" || ending == ".bin") &&
      path.extension() != document.origin.file.extension();
  const OutputFormat named = format_for_name(name);
  return named == OutputFormat::torch && is_joblib && !asks_for_torch ? OutputFormat::joblib : named;
}

}  // namespace ferry::detail
