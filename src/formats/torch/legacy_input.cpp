#include "formats/torch/legacy_input.h"

#include <unordered_map>

#include "base/fail.h"
#include "base/little_endian.h"
#include "codec/pickle_reader.h"
#include "formats/large_bytes.h"
#include "formats/torch/embedded_storages.h"
#include "formats/torch/lift_tensors.h"
#include "formats/torch/persistent_ids.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kMagicAsText = "L119547037146038801333356";

void read_preamble(Cursor& cursor) {
  Graph scratch;
  const NodeId magic = read_pickle(cursor, scratch);
  if (!scratch.is(magic, Kind::big_integer) || scratch.bytes(magic) != kLegacyMagic) {
    fail_damaged(cursor.file(), "a storage within it does not start as torch.save writes one");
  }
  const NodeId version = read_pickle(cursor, scratch);
  if (!scratch.is(version, Kind::integer) || scratch.integer(version) != kLegacyVersion) {
    fail_damaged(cursor.file(), "its format version is not one that PyTorch ever wrote");
  }
  // The system information is ignored, because the data is little-endian whatever the host was.
  static_cast<void>(read_pickle(cursor, scratch));
}

/// Locates each storage's data. The storages follow the list of keys, in its order, and each starts with its
/// element count.
void find_storage_data(const SourcePtr& source, Cursor& cursor, Document& document,
                       const Declarations& declared) {
  std::unordered_map<std::string_view, const DeclaredStorage*> waiting;
  for (const DeclaredStorage& storage : declared.storages) waiting.emplace(storage.key, &storage);
  Graph scratch;
  const NodeId keys = read_pickle(cursor, scratch);
  if (!scratch.is(keys, Kind::list)) fail_damaged(document.name, "its list of storages is malformed");
  for (const NodeId key : scratch.items(keys)) {
    const std::optional<std::string> name = storage_key(scratch, key);
    const auto found = name ? waiting.find(*name) : waiting.end();
    if (found == waiting.end())
      fail_damaged(document.name, "it holds data for a storage that it never describes");
    const DeclaredStorage& storage = *found->second;
    waiting.erase(found);
    if (load_le<std::uint64_t>(cursor.take(sizeof(std::uint64_t)).data()) !=
        storage.nbytes / storage.item_size) {
      fail_damaged(document.name,
                   text("the size of its storage {} is given in two ways", escaped(storage.key)));
    }
    document.storages[storage.id].blob = {
        .source = source, .offset = cursor.position(), .stored_size = storage.nbytes};
    cursor.skip(storage.nbytes);
  }
  if (!waiting.empty()) {
    fail_damaged(document.name, text("the data of {} is missing", counted(waiting.size(), "storage")));
  }
  for (const auto& [id, view] : declared.views) {
    const Blob& base = document.storages[view.base].blob;
    if (view.range.offset + view.range.size > base.stored_size) {
      fail_damaged(document.name, "one of its storages reaches beyond the storage that it is a part of");
    }
    document.storages[id].blob = {
        .source = source, .offset = base.offset + view.range.offset, .stored_size = view.range.size};
  }
}

/// Storages embedded in an embedded file are not read, which rules out recursion.
NodeId read_legacy(const SourcePtr& source, Cursor& cursor, Document& document, bool is_embedded) {
  read_preamble(cursor);
  const auto first = static_cast<NodeId>(document.graph.size());
  const NodeId root = read_streamed_pickle(source, cursor, document);
  const Declarations declared = resolve_persistent_ids(document, first);
  find_storage_data(source, cursor, document, declared);
  if (!is_embedded) lift_embedded_storages(document, first, nullptr);
  lift_tensors(document, first, declared.views);
  return root;
}

}  // namespace

bool looks_like_legacy(std::string_view head) {
  if (head.starts_with(kMagicAsText)) return true;
  // The magic number follows the opcodes PROTO, an optional FRAME, and LONG1.
  const std::size_t at =
      head.starts_with('\x80') ? head.substr(0, 32).find(kLegacyMagic) : std::string_view::npos;
  return at == 4 || at == 13;
}

void read_torch_legacy(const SourcePtr& source, Document& document) {
  Cursor cursor(*source, document.name);
  document.format = Format::torch_legacy;
  document.vocabulary.is_legacy = true;
  document.root = read_legacy(source, cursor, document, false);
  document.trailing_bytes = cursor.remaining();
}

NodeId read_embedded_legacy(const SourcePtr& source, Document& document) {
  Cursor cursor(*source, document.name);
  return read_legacy(source, cursor, document, true);
}

}  // namespace ferry::detail
