#include "load/shard_reader.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "graph/outline.h"
#include "graph/tensor_values.h"
#include "io/damage.h"
#include "io/shards/shard_crc.h"
#include "io/transfer/locate.h"
#include "kernels/crc32.h"
#include "load/state_reader.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

std::uint32_t mixed(std::uint32_t seed, std::initializer_list<std::uint64_t> numbers) {
  return crc32(seed, std::as_bytes(std::span(numbers.begin(), numbers.size())));
}

/// Points each blob at its data. `blobs[i]` holds bytes of `storages[i]`.
void locate_storages(const Document& document, std::span<const StorageId> storages, std::span<Blob> blobs) {
  const Locations found = find_data(blobs);
  for (const BlobDamage& damage : found.damage)
    fail_damaged_storage(document, storages[damage.blob], damage.cause);
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    blobs[i].offset = found.offsets[i];
    blobs[i].framing = nullptr;
  }
}

}  // namespace

ShardReader::ShardReader(const Document& document, std::vector<WantedShard> wanted)
    : document_(&document), stamps_(input_stamps(document)) {
  std::vector<std::size_t> cut;
  for (WantedShard& one : wanted) {
    const Tensor& tensor = document.graph.tensor(one.tensor);
    Shard shard(tensor.shape, item_size(tensor.dtype), one.placements);
    TensorValues values = row_major_values(document, tensor);
    const bool is_record = !values.in_part && !values.blob.filter;
    if (shard.size() == 0) {
      values.blob = {};
    } else if (shard.size() != shard.whole_size()) {
      cut.push_back(parts_.size());
    }
    parts_.push_back({std::move(one), tensor.storage, std::move(shard), std::move(values.blob), is_record});
  }
  std::vector<Blob> wholes = blobs(cut);
  locate_storages(document, storages(cut), wholes);
  for (std::size_t i = 0; i < cut.size(); ++i) {
    Part& part = parts_[cut[i]];
    part.source = std::make_shared<ShardSource>(wholes[i], part.shard, part.is_record && wholes[i].crc);
    part.blob = whole_blob(part.source);
  }
}

std::vector<StorageId> ShardReader::storages(Indices indices) const {
  std::vector<StorageId> ids;
  for (const std::size_t i : indices) ids.push_back(parts_.at(i).storage);
  return ids;
}

std::vector<Blob> ShardReader::blobs(Indices indices) const {
  std::vector<Blob> values;
  for (const std::size_t i : indices) values.push_back(parts_.at(i).blob);
  return values;
}

void ShardReader::verify_whole_tensors(const Progress& progress) const {
  std::set<StorageId> ids;
  for (const Part& part : parts_) {
    if (!part.source && part.shard.size() != 0) ids.insert(part.storage);
  }
  require_intact(*document_, std::vector(ids.begin(), ids.end()), progress);
}

void ShardReader::read(Indices indices, std::span<std::byte* const> destinations,
                       const Progress& progress) const {
  read_storages(*document_, storages(indices), blobs(indices), destinations, {.progress = progress});
}

void ShardReader::require_unchanged_input() const { require_same_stamps(*document_, stamps_); }

std::string ShardReader::report(const Progress& progress) const {
  std::string report;
  std::set<CrcPass> planned;
  std::vector<CrcPass> passes;
  std::vector<Shard> shares;
  std::vector<StorageId> ids;
  std::vector<Blob> records;
  for (const Part& part : parts_) {
    if (part.shard.whole_size() == 0) continue;
    const Blob& record = document_->storages[part.storage].blob;
    if (!record.crc) continue;
    const Shard& shard = part.shard;
    const CrcPass pass{part.storage,
                       mixed(part.wanted.mesh, {shard.replica(), part.is_record ? part.wanted.target : 0})};
    if (part.is_record) {
      if (part.source) report_term(report, pass, part.source->term(), shard.size());
    } else if (planned.insert(pass).second) {
      const auto size = static_cast<std::int64_t>(record.stored_size);
      const MeshPlacement share{0, static_cast<std::int64_t>(shard.count()),
                                static_cast<std::int64_t>(shard.index())};
      passes.push_back(pass);
      shares.emplace_back(std::span(&size, 1), 1, std::span(&share, 1));
      ids.push_back(part.storage);
      records.push_back(record);
      records.back().filter = nullptr;
    }
  }
  locate_storages(*document_, ids, records);
  std::vector<std::shared_ptr<const ShardSource>> sources;
  for (std::size_t i = 0; i < records.size(); ++i) {
    sources.push_back(std::make_shared<ShardSource>(records[i], shares[i], true));
    records[i] = whole_blob(sources.back());
  }
  read_storages(*document_, ids, records, {}, {.progress = progress});
  for (std::size_t i = 0; i < sources.size(); ++i)
    report_term(report, passes[i], sources[i]->term(), sources[i]->size());
  return report;
}

void check_shard_reports(const Document& document, std::span<const std::string_view> reports) {
  const auto size_of = [&](StorageId id) { return document.storages.at(id).blob.stored_size; };
  combine_terms(reports, size_of, [&](CrcPass pass, std::optional<std::uint32_t> crc) {
    if (!crc) {
      fail(ErrorKind::mismatch,
           text("only some of the ranks that share {} have loaded it from {}.",
                listed(paths_using(Outline(document, {}), {&pass.record, 1}).front()), document.name),
           "Give every rank of a DTensor's mesh that DTensor, under the same key.");
    }
    if (const auto cause = checksum_mismatch(document.storages[pass.record].blob, *crc))
      fail_damaged_storage(document, pass.record, *cause);
  });
}

std::uint32_t content_number(const Document& document) {
  std::uint32_t number = 0;
  for (const Storage& storage : document.storages)
    number = mixed(number, {storage.blob.stored_size, storage.blob.crc.value_or(0)});
  return number;
}

}  // namespace ferry::detail
