// This one libFuzzer program covers every parser. `--target=NAME` chooses a row of the table at the end.
#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/devices.h"
#include "base/dtype_table.h"
#include "base/text.h"
#include "codec/pickle_writer.h"
#include "codec/tar_reader.h"
#include "codec/zip_writer.h"
#include "exercise.h"
#include "formats/folders/folder_input.h"
#include "formats/formats.h"
#include "formats/safetensors/input.h"
#include "formats/torch/legacy_input.h"
#include "formats/torch/pickle_input.h"
#include "formats/torch/zip_input.h"
#include "graph/selector.h"
#include "inventory/inventory.h"
#include "io/sources/latin1.h"
#include "ops/edit.h"

namespace ferry::fuzz {
namespace {

using namespace detail;

/// Calls a reader directly, so that no mutation is wasted on the detection of the format.
void read_as(void (*reader)(const SourcePtr&, Document&), std::string bytes) {
  Document document;
  document.name = "input";
  document.file_size = bytes.size();
  if (attempt([&] { reader(memory_source(document.name, std::move(bytes)), document); }))
    exercise(std::move(document));
}

/// Wraps a pickle in a zip file with correct checksums, since a mutated file's would not match.
std::string archive_around(const std::string& pickle) {
  const auto blob = [](std::string bytes) {
    const SourcePtr source = memory_source("input", std::move(bytes));
    return Blob{.source = source, .stored_size = source->size()};
  };
  constexpr int kRecords = 12;
  ZipWriter zip;
  zip.add("a/data.pkl", blob(pickle));
  for (int key = 0; key < kRecords; ++key) zip.add(text("a/data/{}", key), blob(std::string(256, '\1')));
  return bytes_of(std::move(zip).finish());
}

void pickle(const std::string& input) {
  read_as(read_plain_pickle, input);
  read_as(read_torch_zip, archive_around(input));
}

void zip(const std::string& input) { read_as(read_torch_zip, input); }

/// The input is a program's records, each as its name, a newline, its content and a separator. They are
/// zipped with correct checksums.
void program(const std::string& input) {
  constexpr std::string_view kSeparator = "\n--record--\n";
  ZipWriter archive;
  for (std::string_view rest = input; !rest.empty();) {
    const std::string_view record = rest.substr(0, rest.find(kSeparator));
    rest.remove_prefix(std::min(record.size() + kSeparator.size(), rest.size()));
    const std::string_view name = record.substr(0, record.find('\n'));
    const std::string_view content = record.substr(std::min(name.size() + 1, record.size()));
    archive.add(text("a/{}", name), whole_blob(memory_source("input", std::string(content))));
  }
  read_as(read_torch_zip, bytes_of(std::move(archive).finish()));
}

void legacy(const std::string& input) { read_as(read_torch_legacy, input); }

/// Opens the input as it is, and then again with its size field corrected to the mutated header's length.
void safetensors(const std::string& input) {
  attempt([&] { exercise(open_document(memory_source("input", input))); });
  const std::size_t end = input.rfind("}}");
  if (end == std::string::npos || end < sizeof(std::uint64_t)) return;
  const std::uint64_t size = std::min(input.find_first_not_of("} ", end), input.size()) - sizeof size;
  read_as(read_safetensors,
          std::string(reinterpret_cast<const char*>(&size), sizeof size) + input.substr(sizeof size));
}

/// Reads the input as a joblib file, as bytes that a pickle holds, and as the text that protocol 2 makes of
/// bytes.
void nested(const std::string& input) {
  attempt([&] { exercise(open_document(memory_source("input", input))); });
  Graph graph;
  for (const bool native : {true, false}) {
    const NodeId root = graph.add_tuple({graph.add_bytes(Kind::bytes, input)});
    const std::string outer = PickleWriter(graph, "input", {.native_bytes = native}).write(root);
    attempt([&] { exercise(open_document(memory_source("input", outer))); });
  }
  attempt([&] {
    const SourcePtr decoded = text_as_bytes(bytes_as_text(memory_source("input", input)));
    require(read_string(*decoded, 0, decoded->size()) == input, "bytes survive being written as text");
    const SourcePtr bytes = text_as_bytes(memory_source("input", input));
    static_cast<void>(read_string(*bytes, 0, bytes->size()));
  });
}

/// Opens the input as it is, and then again with the checksum of each tar header corrected.
void archive(const std::string& input) {
  attempt([&] { exercise(open_document(memory_source("input", input))); });
  constexpr std::size_t kBlock = 512;
  constexpr std::size_t kChecksum = 148;
  std::string repaired = input;
  for (std::size_t at = 0; at + kBlock <= repaired.size(); at += kBlock) {
    if (!looks_like_tar(std::string_view(repaired).substr(at))) continue;
    repaired.replace(at + kChecksum, 8, 8, ' ');
    unsigned sum = 0;
    for (const char byte : repaired.substr(at, kBlock)) sum += static_cast<unsigned char>(byte);
    repaired.replace(at + kChecksum, 6, text("{:06o}", sum));
  }
  if (repaired != input) attempt([&] { exercise(open_document(memory_source("input", repaired))); });
}

/// The first line is the name of a file, which gets the rest as its content. It lies in a folder with the
/// shards of the working folder.
void folder(const std::string& input) {
  namespace fs = std::filesystem;
  const std::string name = input.substr(0, input.find('\n'));
  if (name.size() == input.size() || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
    return;
  fs::remove_all("folder");
  fs::create_directory("folder");
  for (const fs::directory_entry& entry : fs::directory_iterator(".")) {
    const bool fits = entry.path().extension() == (name.ends_with("metadata") ? ".distcp" : ".safetensors");
    if (fits) fs::copy_file(entry.path(), "folder" / entry.path().filename());
  }
  std::ofstream("folder/" + name, std::ios::binary) << input.substr(name.size() + 1);
  attempt([&] { exercise(open_document(fs::path("folder"))); });
  attempt([&] { exercise(open_whole_folder("folder")); });
}

/// Writes the input as the file that lists the shards, and opens it. The shards are in the working folder.
void open_beside_shards(const std::filesystem::path& listing, const std::string& input) {
  std::ofstream(listing, std::ios::binary) << input;
  attempt([&] { exercise(open_document(listing)); });
}

void index(const std::string& input) { open_beside_shards("input.index.json", input); }

void dcp(const std::string& input) { open_beside_shards(".metadata", input); }

/// Adds one edit. The line is a letter that chooses the option, followed by the option's argument.
void add_option(std::string_view line, Edits& edits) {
  const std::string typed(line.substr(1));
  const std::size_t equals = std::min(find_assignment(typed), typed.size());
  const std::string left = typed.substr(0, equals);
  const std::string right = typed.substr(std::min(equals + 1, typed.size()));
  switch (line.front()) {
    case 'k': edits.keep.push_back(typed); break;
    case 'd': edits.drop.push_back(typed); break;
    case 'p': edits.place.emplace_back(left, parse_device(right, {})); break;
    case 'n': edits.rename.emplace_back(left, right); break;
    case 'v': edits.set.emplace_back(left, right); break;
    case 'f': edits.cast_rules.emplace_back(left, parse_dtype(right)); break;
    case 't': edits.map_strings = true; break;
    case 'u': edits.untie = true; break;
    case 'm': edits.map = DeviceMap::Pairs{{Device(left), Device(right)}}; break;
    case 'c': edits.cast = parse_dtype(typed); break;
    case 's': edits.strip_prefix = typed; break;
    case 'r': edits.root = typed; break;
    default: edits.compact = parse_size(typed) > 0;
  }
}

/// The first line is the name of a checkpoint in the working folder.
void selector(const std::string& input) {
  std::istringstream lines(input);
  std::string line;
  if (!std::getline(lines, line) || line.find('/') != std::string::npos) return;
  attempt([&] {
    Document document = open_document(std::filesystem::path(line));
    Edits edits;
    while (std::getline(lines, line)) {
      if (!line.empty()) add_option(line, edits);
    }
    attempt([&] { static_cast<void>(make_inventory(document, edits.keep)); });
    const std::string before = to_json(make_inventory(document));
    if (attempt([&] { apply_edits(document, edits); })) return check_rewriting(document);
    require(to_json(make_inventory(document)) == before, "a failed edit changes nothing");
  });
}

struct Target {
  std::string_view flag;
  void (*run)(const std::string& input);
};

constexpr auto kTargets = std::to_array<Target>({
    {"--target=pickle", pickle},
    {"--target=zip", zip},
    {"--target=torchscript", program},
    {"--target=pt2", program},
    {"--target=legacy", legacy},
    {"--target=safetensors", safetensors},
    {"--target=index", index},
    {"--target=dcp", dcp},
    {"--target=nested", nested},
    {"--target=archive", archive},
    {"--target=folder", folder},
    {"--target=selector", selector},
});

const Target* chosen = nullptr;

}  // namespace
}  // namespace ferry::fuzz

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  using namespace ferry::fuzz;
  for (const Target& target : kTargets) {
    if (std::count(*argv, *argv + *argc, target.flag) > 0) chosen = &target;
  }
  require(chosen != nullptr, "the arguments include --target=NAME");
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  ferry::fuzz::chosen->run({data, size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
