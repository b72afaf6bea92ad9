#include "ops/restore_frozen.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>

#include "base/fail.h"
#include "graph/outline.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "io/filters.h"
#include "io/transfer/worker_group.h"
#include "ops/fingerprints.h"
#include "ops/transaction.h"
#include "ops/verify.h"
#include "os/os.h"

namespace ferry::detail {
namespace {

bool is_fingerprints_key(std::string_view key) { return key.substr(key.rfind('.') + 1) == kFingerprintsKey; }

struct FrozenWeight {
  std::string key;
  std::string path;
  std::string fingerprint;
};

/// Maps the id of each entry of fingerprints to the weights that it stands for.
using FrozenEntries = std::map<EntryId, std::vector<FrozenWeight>>;

FrozenEntries find_frozen_entries(const Outline& outline) {
  FrozenEntries entries;
  std::map<EntryId, std::set<std::string>> keys_by_parent;
  for (EntryId id = 1; id < outline.size(); ++id) {
    const Entry& entry = outline[id];
    const std::string_view own_key = entry.segment.text;
    if (entry.slot != Entry::Slot::value || !is_fingerprints_key(own_key)) continue;
    const auto [known, is_first] = keys_by_parent.try_emplace(entry.parent);
    if (is_first) {
      for (const EntryId other : outline.children(entry.parent))
        known->second.emplace(outline[other].segment.text);
    }
    const std::string_view prefix = own_key.substr(0, own_key.size() - kFingerprintsKey.size());
    std::vector<FrozenWeight>& weights = entries[id];
    for (const auto& [name, fingerprint] :
         read_fingerprints(outline.document(), entry.node, outline.path(id))) {
      const std::string key = text("{}{}", prefix, name);
      if (!known->second.insert(key).second) continue;  // As in loading, values win over a fingerprint.
      std::string path = entry.parent == 0 ? "" : outline.path(entry.parent) + '/';
      append_segment(path, Segment::name(key));
      weights.push_back({key, std::move(path), fingerprint});
    }
  }
  return entries;
}

/// A tensor of a pretrained file, with its elements in row-major order.
struct PretrainedTensor {
  Blob blob;
  DType dtype;
  Dims shape;
};

/// Hashes pretrained tensors until it has one for each wanted fingerprint.
class FingerprintSearch {
 public:
  FingerprintSearch(std::set<std::string> wanted, const Progress& progress)
      : wanted_(std::move(wanted)), progress_(progress) {}

  /// A model is often loaded in another dtype than its file has, so each cast is tried too. The small tensors
  /// show cheaply which is the likeliest for the large ones.
  std::map<std::string, PretrainedTensor> run(std::span<const Document* const> documents) && {
    constexpr std::uint64_t kSmallBytes = 1U << 20U;
    std::vector<PretrainedTensor> small;
    std::vector<PretrainedTensor> large;
    for (const Document* document : documents) {
      for (const NodeId node : reachable_nodes(*document)) {
        if (!document->graph.is(node, Kind::tensor)) continue;
        const Tensor& tensor = document->graph.tensor(node);
        if (tensor.kind != TensorKind::dense || !has_plain_values(tensor)) continue;
        const Blob blob = row_major_values(*document, tensor).blob;
        (blob.size() <= kSmallBytes ? small : large).push_back({blob, tensor.dtype, tensor.shape});
      }
    }
    struct Pass {
      std::optional<DType> cast{};
      std::size_t hits = 0;
    };
    std::array<Pass, 5> passes{{{}, {DType::float32}, {DType::bfloat16}, {DType::float16}, {DType::float64}}};
    for (Pass& pass : passes) pass.hits = search(small, pass.cast);
    std::ranges::stable_sort(passes, std::greater(), &Pass::hits);
    for (const Pass& pass : passes) search(large, pass.cast);
    return std::move(found_);
  }

 private:
  /// Returns the number of fingerprints that it found.
  std::size_t search(std::vector<PretrainedTensor> tensors, std::optional<DType> cast) {
    constexpr std::size_t kMaxThreads = 8;
    if (cast)
      std::erase_if(tensors, [&](const auto& one) { return !is_castable(one.dtype) || one.dtype == *cast; });
    if (wanted_.empty() || tensors.empty()) return 0;
    std::uint64_t total = 0;
    std::size_t threads = std::min({os::usable_cores(), kMaxThreads, tensors.size()});
    for (PretrainedTensor& tensor : tensors) {
      if (cast)
        tensor.blob.filter =
            chain(tensor.blob.filter, cast_filter(std::exchange(tensor.dtype, *cast), *cast));
      if (tensor.blob.source && tensor.blob.source->access() == Source::Access::sequential) threads = 1;
      total += tensor.blob.size();
    }
    const std::size_t before = found_.size();
    WorkerGroup workers(progress_, total);
    workers.run(threads, [&] {
      for (std::size_t i = workers.claim(); i < tensors.size(); i = workers.claim()) {
        const std::string fingerprint = hash(tensors[i], workers);
        const std::scoped_lock lock(mutex_);
        if (wanted_.erase(fingerprint) > 0) found_.emplace(fingerprint, tensors[i]);
        if (wanted_.empty()) return;
      }
    });
    return found_.size() - before;
  }

  static std::string hash(PretrainedTensor tensor, WorkerGroup& workers) {
    constexpr std::uint64_t kChunkBytes = 8U << 20U;
    Sha256 digest;
    const std::string header = fingerprint_header(to_string(tensor.dtype), tensor.shape);
    digest.update(std::as_bytes(std::span(header)));
    locate({&tensor.blob, 1});
    const std::uint64_t size = tensor.blob.size();
    std::vector<std::byte> chunk;
    for (std::uint64_t at = 0; at < size; at += chunk.size()) {
      chunk.resize(std::min(kChunkBytes, size - at));
      read_range(tensor.blob, at, chunk);
      digest.update(chunk);
      workers.advance(chunk.size());
    }
    return to_fingerprint(digest);
  }

  std::mutex mutex_;  // It guards the two members that follow while threads run.
  std::set<std::string> wanted_;
  std::map<std::string, PretrainedTensor> found_;
  const Progress& progress_;
};

[[noreturn]] void fail_not_restored(const Document& document, std::span<const Document* const> pretrained,
                                    std::span<const std::string> absent, std::size_t total) {
  std::vector<std::string> names;
  for (const Document* source : pretrained) {
    require_intact(*source, used_storages(*source));  // Damage would be the real cause.
    names.push_back(source->name);
  }
  fail(ErrorKind::mismatch,
       text("no tensor of {} matches the fingerprints of {} of the {} of {}: {}.", listed(names),
            absent.size(), counted(total, "frozen weight"), document.name, listed(absent)),
       "Give each file that the frozen weights were loaded from. If the model changed them on loading, as by "
       "resizing or fusing, save the state_dict() of a new pretrained model without exclude_frozen, and give "
       "that.");
}

/// Equal values do not make two weights tied, so each gets a storage of its own.
NodeId add_restored(Document& document, const PretrainedTensor& values, const Device& device) {
  Graph& graph = document.graph;
  return graph.add_tensor({.dtype = values.dtype,
                           .shape = graph.keep(values.shape),
                           .strides = graph.keep(contiguous_strides(values.shape)),
                           .storage = document.add_storage({.blob = values.blob, .device = device})});
}

}  // namespace

bool leaves_out_frozen(const Document& document) {
  const Graph& graph = document.graph;
  const NodeId dict = graph.mapping(document.root);
  return dict != kNoNode && std::ranges::any_of(graph.items(dict), [&](NodeId item) {
           return graph.is(item, Kind::string) && is_fingerprints_key(graph.bytes(item));
         });
}

std::vector<std::string> restore_frozen(Document& document, std::span<const Document* const> pretrained,
                                        const Progress& progress) {
  if (pretrained.empty()) {
    fail(ErrorKind::argument,
         text("no checkpoint is given to restore the frozen weights of {} from.", document.name),
         "Give the one that has the pretrained weights.");
  }
  const Outline outline(document);
  const FrozenEntries entries = find_frozen_entries(outline);
  if (entries.empty()) {
    fail(ErrorKind::no_match,
         text("{} has no entry {}, so it has no frozen weights to restore.", document.name, kFingerprintsKey),
         "Give the checkpoint as it was saved under exclude_frozen, before any edit.");
  }
  std::set<std::string> wanted;
  for (const auto& [id, weights] : entries) {
    for (const FrozenWeight& weight : weights) wanted.insert(weight.fingerprint);
  }
  const auto found = FingerprintSearch(std::move(wanted), progress).run(pretrained);
  std::vector<std::string> paths;
  std::vector<std::string> absent;
  for (const auto& [id, weights] : entries) {
    for (const FrozenWeight& weight : weights)
      (found.contains(weight.fingerprint) ? paths : absent).push_back(weight.path);
  }
  if (!absent.empty()) fail_not_restored(document, pretrained, absent, paths.size() + absent.size());

  // The weights take their entry's place. Later entries go first, so that the positions of earlier ones hold.
  Graph& graph = document.graph;
  std::map<NodeId, std::vector<NodeId>> dicts;
  for (auto one = entries.rbegin(); one != entries.rend(); ++one) {
    const Entry& entry = outline[one->first];
    const Device device = device_of(document, entry.node);
    std::vector<NodeId> restored;
    for (const FrozenWeight& weight : one->second) {
      restored.insert(restored.end(), {graph.add_string(weight.key),
                                       add_restored(document, found.at(weight.fingerprint), device)});
    }
    const std::span<const NodeId> old = graph.items(entry.container);
    std::vector<NodeId>& pairs = dicts.try_emplace(entry.container, old.begin(), old.end()).first->second;
    const auto key = pairs.begin() + entry.position - 1;
    pairs.insert(pairs.erase(key, key + 2), restored.begin(), restored.end());
  }
  for (const Document* source : pretrained)
    std::ranges::copy(source->inputs, std::back_inserter(document.inputs));
  Transaction transaction;
  for (const auto& [dict, pairs] : dicts) transaction.assign_items(graph, dict, pairs);
  transaction.commit();
  return paths;
}

}  // namespace ferry::detail
