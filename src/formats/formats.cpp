#include "formats/formats.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "formats/not_a_checkpoint.h"
#include "formats/safetensors/input.h"
#include "formats/safetensors/output.h"
#include "formats/torch/legacy_input.h"
#include "formats/torch/pickle_input.h"
#include "formats/torch/zip_input.h"
#include "formats/torch/zip_output.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kHeadBytes = 512;

struct Reader {
  bool (*recognises)(std::string_view head);
  void (*read)(const SourcePtr& source, Document& document);
};

// Safetensors starts with a number, whose bytes can look like any signature, so it is asked first.
constexpr auto kReaders = std::to_array<Reader>({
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
         "Load each save in turn from one open file, and save each to a file of its own.");
  }
}

/// Completes the list with the storages behind gathered ones, and keeps each once.
void add_gathered_inputs(const Document& document, OutputPlan& plan) {
  std::vector<StorageId>& inputs = plan.read_in_part;
  for (StorageId id : plan.blob_storages) {
    while (id != kNoStorage && (id = document.storages[id].gathered_from) != kNoStorage) inputs.push_back(id);
  }
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
}

}  // namespace

Document open_document(const std::filesystem::path& path) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) fail_folder(path);
  return open_document(open_file(path));
}

Document open_document(const SourcePtr& source) {
  const std::string head = read_string(*source, 0, std::min(source->size(), kHeadBytes));
  const auto* reader =
      std::ranges::find_if(kReaders, [&](const Reader& row) { return row.recognises(head); });
  if (reader == kReaders.end()) fail_unrecognised(*source, head);
  Document document;
  document.name = source->name();
  document.file_size = source->size();
  reader->read(source, document);
  return document;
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
