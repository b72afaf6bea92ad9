#include "formats/program/program_output.h"

#include <algorithm>

#include "base/fail.h"
#include "base/limits.h"
#include "base/little_endian.h"
#include "codec/pickle_opcodes.h"
#include "codec/pickle_reader.h"
#include "codec/pickle_writer.h"
#include "codec/zip_writer.h"
#include "formats/program/script_code.h"
#include "io/sources/layout_source.h"
#include "io/transfer/read_blobs.h"

namespace ferry::detail {
namespace {

using DeviceOfPatch = std::function<Device(const Patch&)>;

/// Patches make no real record grow by more than this factor.
constexpr std::uint64_t kLargestGrowth = 16;

std::string spelling_of(const Device& device, Patch::Spelling spelling) {
  if (spelling == Patch::Spelling::name) return device.str();
  if (spelling == Patch::Spelling::type) return std::string(device.type());
  const std::optional<int> index = device.index();
  return text(R"({{"type": "{}", "index": {}}})", device.type(), index ? std::to_string(*index) : "null");
}

bool applies(const Patch& patch, const DeviceOfPatch& device_of_patch) {
  return !patch.only_if_moved || device_of_patch(patch) != patch.saved;
}

std::string replacement(const Patch& patch, const DeviceOfPatch& device_of_patch) {
  const std::string spelled = patch.has_device() ? spelling_of(device_of_patch(patch), patch.spelling) : "";
  std::string out;
  if (patch.pickled) {
    out += static_cast<char>(Op::binunicode);
    append_le<std::uint32_t>(out, patch.before.size() + spelled.size() + patch.after.size());
  }
  return out.append(patch.before).append(spelled).append(patch.after);
}

Blob blob_holding(const Document& document, std::string bytes) {
  return whole_blob(memory_source(document.name, std::move(bytes)));
}

std::string record_bytes(const Document& document, const ProgramRecord& record) {
  std::string bytes(record.blob.size(), '\0');
  read_record(document, record, bytes.data());
  return bytes;
}

class ProgramWriter {
 public:
  explicit ProgramWriter(const Document& document)
      : document_(document),
        device_([&document](const Patch& patch) { return current_device(document, patch); }) {}

  /// The layout has one blob for each record.
  [[nodiscard]] Layout lay_out(std::string_view folder,
                               std::span<const ProgramRecord> records) const {  // NOLINT(misc-no-recursion)
    std::map<std::string, const ProgramRecord*, std::less<>> shifted;
    for (const ProgramRecord& record : records) {
      if (record.content == ProgramRecord::Content::code && has_moved(record))
        shifted[record.name + ".debug_pkl"] = &record;
    }
    ZipWriter zip;
    for (const ProgramRecord& record : records) {
      const auto code = shifted.find(record.name);
      Blob blob = record.blob;
      if (code != shifted.end())
        blob = shift_source_ranges(record, *code->second);
      else if (has_moved(record))
        blob = blob_holding(document_, patched_bytes(document_, record, device_));
      else if (has_moved_within(record))
        blob = whole_blob(layout_source(document_.name, lay_out("archive/", record.inner)));
      zip.add(std::string(folder) + record.name, std::move(blob));
    }
    return std::move(zip).finish();
  }

  [[nodiscard]] bool has_moved_within(const ProgramRecord& record) const {
    return std::ranges::any_of(record.inner, [&](const ProgramRecord& inner) { return has_moved(inner); });
  }

  [[nodiscard]] bool has_moved(const Patch& patch) const {
    if (!patch.has_device()) return false;
    const Device device = device_(patch);
    if (device == patch.saved) return false;
    if (is_plain_tag(device.str())) return true;
    fail(ErrorKind::argument,
         text("'{}' cannot be written into the code of {} as a device.", escaped(device.str()),
              document_.name),
         "Write a type and perhaps an index, such as cpu or cuda:0.");
  }

 private:
  [[nodiscard]] bool has_moved(const ProgramRecord& record) const {
    return std::ranges::count_if(record.patches, [&](const Patch& patch) { return has_moved(patch); }) > 0;
  }

  /// A `.debug_pkl` has a row (offset in the code, source range, ...) for each stretch of the code, with
  /// which an error shows the Python line that it came from. The offsets follow the patches.
  [[nodiscard]] Blob shift_source_ranges(const ProgramRecord& record, const ProgramRecord& code) const {
    std::vector<std::pair<std::uint64_t, std::int64_t>> shifts{{0, 0}};
    for (const Patch& patch : code.patches) {
      const std::int64_t growth =
          std::ssize(replacement(patch, device_)) - static_cast<std::int64_t>(patch.range.size);
      if (growth != 0 && applies(patch, device_))
        shifts.emplace_back(patch.range.offset + patch.range.size, shifts.back().second + growth);
    }
    if (shifts.size() == 1 || record.blob.size() > kLargePickle) return record.blob;
    const SourcePtr pickle = memory_source(document_.name, record_bytes(document_, record));
    try {
      Graph graph;
      Cursor cursor(*pickle, document_.name);
      const NodeId root = read_pickle(cursor, graph);
      if (!graph.is(root, Kind::tuple) || graph.items(root).empty()) return record.blob;
      // Since PyTorch 1.12 a format's name and a table of strings come before the rows.
      const NodeId rows = graph.is(graph.items(root).front(), Kind::string) ? graph.items(root).back() : root;
      if (!graph.is(rows, Kind::tuple)) return record.blob;
      for (const NodeId row : graph.items(rows)) {
        if (!graph.is(row, Kind::tuple) || graph.items(row).empty() ||
            !graph.is(graph.items(row).front(), Kind::integer))
          continue;
        const std::int64_t offset = graph.integer(graph.items(row).front());
        if (offset < 0 || static_cast<std::uint64_t>(offset) > code.blob.size()) continue;
        const auto after = std::ranges::upper_bound(shifts, static_cast<std::uint64_t>(offset), {},
                                                    &decltype(shifts)::value_type::first);
        graph.items(row).front() = graph.add_integer(offset + std::prev(after)->second);
      }
      return blob_holding(document_, PickleWriter(graph, document_.name).write(root));
    } catch (const Error&) {
      // PyTorch does not check that the source it quotes is UTF-8. Without the shift the program still runs.
      return record.blob;
    }
  }

  const Document& document_;
  DeviceOfPatch device_;
};

}  // namespace

void read_record(const Document& document, const ProgramRecord& record, char* out) {
  auto* const destination = reinterpret_cast<std::byte*>(out);
  for (const BlobDamage& damage : read_blobs({&record.blob, 1}, {&destination, out != nullptr ? 1U : 0U}))
    fail_damaged(document.name, text("its record {} is unreadable: {}", escaped(record.name), damage.cause));
}

std::string patched_bytes(const Document& document, const ProgramRecord& record,
                          const DeviceOfPatch& device) {
  const std::string bytes = record_bytes(document, record);
  std::string out;
  std::uint64_t done = 0;
  for (const Patch& patch : record.patches) {
    if (!applies(patch, device)) continue;
    if (patch.range.offset < done || patch.range.offset + patch.range.size > bytes.size())
      fail_damaged(document.name, text("its record {} has two uses", escaped(record.name)));
    out.append(bytes, done, patch.range.offset - done).append(replacement(patch, device));
    done = patch.range.offset + patch.range.size;
    if (out.size() > std::min(kLargestGrowth * bytes.size() + 4096, kMaxPickleBytes))
      fail_limit(document.name,
                 text("its record {} repeats its devices over and over", escaped(record.name)));
  }
  return out.append(bytes, done);
}

void fail_program_output(const Document& document, std::string_view output) {
  fail(ErrorKind::unsupported,
       text("{} is {}, and {} would lose its code.", document.name, program_noun(document), output),
       "To write only its weights, add --state-dict (state_dict in the API).");
}

OutputPlan plan_program(const Document& document, OutputFormat format) {
  const Program& program = *document.program;
  if (format != OutputFormat::torch) fail_program_output(document, text("a {} file", to_string(format)));
  if (program.broken) throw Error(*program.broken);
  const ProgramWriter writer(document);
  for (const Patch& patch : program.unpatchable) {
    if (!writer.has_moved(patch)) continue;
    fail(ErrorKind::unsupported,
         text("{} records the device {} in a form that cannot be rewritten.", document.name,
              escaped(patch.saved.str())),
         "Save the program again on the device that it will run on, or take its weights with --state-dict.");
  }
  OutputPlan plan;
  plan.layout = writer.lay_out(program.folder, program.records);
  for (const ProgramRecord& record : program.records) {
    plan.blob_storages.push_back(record.storage);
    if (!writer.has_moved_within(record)) continue;
    for (const ProgramRecord& inner : record.inner) {
      inner.storage != kNoStorage ? plan.read_in_part.push_back(inner.storage)
                                  : read_record(document, inner, nullptr);
    }
  }
  return plan;
}

}  // namespace ferry::detail
