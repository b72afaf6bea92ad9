#include "ops/shared_save.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <unordered_map>

#include "base/fail.h"
#include "graph/tensor_values.h"
#include "io/shards/shard_crc.h"
#include "io/shards/write_shards.h"
#include "io/sink.h"
#include "ops/output_limits.h"
#include "ops/output_review.h"

namespace ferry::detail {
namespace {

/// The pass over the bytes that go into the file has this in place of a copy's number.
constexpr std::uint32_t kStoredCopy = std::numeric_limits<std::uint32_t>::max();

class SharedBytes final : public Source {
 public:
  using Source::Source;

  void read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    fail(ErrorKind::unsupported, text("{} needs data that only other ranks hold.", name()),
         "Save a torch zip file or safetensors.");
  }
};

std::string name_of(const SharedTarget& target) { return escaped(target.path.string()); }

std::filesystem::path hidden_path_of(const SharedTarget& target) {
  return os::replaced_file(target.path, name_of(target)).replace_filename(target.hidden_name);
}

std::unique_ptr<os::SharedOutput> join_save(const SharedTarget& target) {
  try {
    return os::open_shared_output(hidden_path_of(target), name_of(target));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::io ||
        std::errc(error.system_code()) != std::errc::no_such_file_or_directory)
      throw;
  }
  fail(ErrorKind::unsupported,
       text("the ranks do not share the folder of {}: the file that the first rank has started there cannot "
            "be seen from this one.",
            name_of(target)),
       "Give every rank the same path, on a file system that all of their hosts mount.");
}

/// The replicas take turns by a hash of the tensor's number, so that the sizes of a model's layers, which
/// repeat, do not always fall to the same one.
bool is_own_turn(const Shard& shard, std::uint32_t number) {
  constexpr std::uint32_t kGoldenRatio = 0x9E3779B9;
  const std::uint32_t fraction = number * kGoldenRatio;
  return (fraction * shard.replicas()) >> 32U == shard.replica();
}

void write_literals(const Layout& layout, std::span<const std::optional<std::uint32_t>> crcs,
                    os::SharedOutput& file) {
  auto slot = layout.checksum_slots().begin();
  std::size_t done = 0;
  const auto write_until = [&](Layout::Placement stop) {
    std::string bytes(layout.literals().substr(done, stop.literals_before - done));
    const std::uint64_t start = stop.offset - bytes.size();
    for (; slot != layout.checksum_slots().end() && slot->offset < stop.offset; ++slot) {
      const std::uint32_t crc = crcs[slot->blob].value_or(0);
      std::memcpy(&bytes[slot->offset - start], &crc, sizeof crc);
    }
    file.write(start, std::as_bytes(std::span(bytes)), false);
    done = stop.literals_before;
  };
  for (const Layout::Placement& placement : layout.placements()) write_until(placement);
  write_until({layout.size(), layout.literals().size()});
}

}  // namespace

StorageId add_shared_storage(Document& document, std::uint64_t size) {
  return document.add_storage({.blob = whole_blob(std::make_shared<SharedBytes>(document.name, size))});
}

SharedSave::SharedSave(const Document& document, std::span<const StorageId> shared, SharedTarget target)
    : document_(&document),
      target_(std::move(target)),
      format_(format_for_name(target_.path)),
      plan_(plan_output(document, format_)),
      blobs_(shared.size()),
      offsets_(shared.size()),
      crcs_(plan_.layout.blobs().size()) {
  std::unordered_map<StorageId, std::size_t> numbers;
  for (std::size_t number = 0; number < shared.size(); ++number) numbers.emplace(shared[number], number);
  for (std::size_t blob = 0; blob < plan_.blob_storages.size(); ++blob) {
    const auto found = numbers.find(plan_.blob_storages[blob]);
    if (found == numbers.end()) continue;
    blobs_[found->second] = blob;
    offsets_[found->second] = plan_.layout.placements()[blob].offset;
  }
  const std::filesystem::path hidden = hidden_path_of(target_);
  check_writable(target_.path, plan_.layout.size());
  output_ = os::create_output(
      target_.path, name_of(target_),
      {.durable = target_.durable, .try_unnamed = false, .hidden_name = target_.hidden_name});
  const std::unique_ptr<os::SharedOutput> file = os::open_shared_output(hidden, name_of(target_));
  file->set_size(plan_.layout.size());
  file->finish(false);
}

std::vector<std::uint32_t> SharedSave::add_reports(std::span<const std::string_view> reports) {
  const auto size_of = [&](std::uint32_t number) -> std::uint64_t {
    const std::optional<std::size_t> blob = blobs_.at(number);
    return blob ? plan_.layout.blobs()[*blob].size() : 0;
  };
  std::vector<std::optional<std::uint32_t>> first_seen(blobs_.size());
  std::vector<bool> differs(blobs_.size());
  combine_terms(reports, size_of, [&](CrcPass pass, std::optional<std::uint32_t> crc) {
    if (const auto blob = blobs_[pass.record]; blob && pass.replica == kStoredCopy) crcs_[*blob] = crc;
    if (!first_seen[pass.record]) first_seen[pass.record] = crc;
    if (!crc || crc != first_seen[pass.record]) differs[pass.record] = true;
  });
  std::vector<std::uint32_t> numbers;
  for (std::uint32_t number = 0; number < differs.size(); ++number) {
    if (differs[number]) numbers.push_back(number);
  }
  return numbers;
}

std::vector<std::string> SharedSave::commit(const Progress& progress) {
  const Layout& layout = plan_.layout;
  for (const std::optional<std::size_t> blob : blobs_) {
    if (!blob || crcs_[*blob] || layout.blobs()[*blob].size() == 0) continue;
    fail(ErrorKind::mismatch,
         text("the shards that the ranks wrote to {} do not make up every tensor.", name_of(target_)),
         "Save on every rank of each DTensor's mesh.");
  }
  std::vector<PlacedShard> rest;
  std::vector<std::size_t> rest_blobs;
  for (std::size_t i = 0; i < crcs_.size(); ++i) {
    if (crcs_[i]) continue;
    const auto size = static_cast<std::int64_t>(layout.blobs()[i].size());
    rest.push_back({layout.blobs()[i], Shard({&size, 1}, 1, {}), layout.placements()[i].offset});
    rest_blobs.push_back(i);
  }
  const std::unique_ptr<os::SharedOutput> file = join_save(target_);
  const std::vector<std::uint32_t> crcs = write_shards(rest, *file, progress);
  for (std::size_t i = 0; i < crcs.size(); ++i) crcs_[rest_blobs[i]] = crcs[i];
  write_literals(layout, crcs_, *file);
  file->finish(false);
  output_->commit();
  output_.reset();

  SaveReport report{.nbytes = layout.size(), .warnings = plan_.warnings, .format = format_};
  report.path = target_.path;
  if (std::optional<std::string> warning = warning_of_limits(*document_, plan_, format_, 0))
    report.warnings.push_back(std::move(*warning));
  for (std::string& warning : review_output(*document_, {}, report, Compression::none))
    report.warnings.push_back(std::move(warning));
  return report.warnings;
}

std::string write_own_shards(const Document& values, std::span<const OwnShard> shards,
                             const SharedTarget& target, const Progress& progress) {
  const std::unique_ptr<os::SharedOutput> file = join_save(target);
  const std::span<const NodeId> tensors = values.graph.items(values.root);
  std::vector<PlacedShard> placed;
  std::vector<CrcPass> passes;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const OwnShard& own = shards[i];
    const Tensor& tensor = values.graph.tensor(tensors[i]);
    Shard shard(own.whole_shape, item_size(tensor.dtype), own.placements);
    if (!is_own_turn(shard, own.number)) continue;
    placed.push_back({row_major_values(values, tensor).blob, std::move(shard),
                      own.copy ? std::nullopt : std::optional(own.offset)});
    passes.push_back({own.number, own.copy.value_or(kStoredCopy)});
  }
  const std::vector<std::uint32_t> terms = write_shards(placed, *file, progress);
  file->finish(target.durable);
  std::string report;
  for (std::size_t i = 0; i < placed.size(); ++i)
    report_term(report, passes[i], terms[i], placed[i].shard.size());
  return report;
}

void abandon_shared_save(const SharedTarget& target) noexcept {
  try {
    std::filesystem::remove(hidden_path_of(target));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the save's own failure is reported.
  }
}

}  // namespace ferry::detail
