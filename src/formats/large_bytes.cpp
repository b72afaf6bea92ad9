#include "formats/large_bytes.h"

#include "base/flat_map.h"
#include "io/sources/latin1.h"

namespace ferry::detail {

NodeId read_streamed_pickle(const SourcePtr& source, Cursor& cursor, Document& document,
                            PickleOptions options) {
  Graph& graph = document.graph;
  const auto first = static_cast<NodeId>(graph.size());
  options.leaves_large_bytes = true;
  options.vocabulary = &document.vocabulary;
  if (const PickleLimits outer = PickleLimits::if_compressed_to(document.nesting.compressed_size);
      outer.held_bytes < options.limits.held_bytes) {
    options.limits = outer;
  }
  const NodeId root = read_pickle(cursor, graph, options);
  // Several nodes may have one extent, and text is measured only once.
  FlatMap<std::uint64_t, std::uint32_t> by_offset;
  for (NodeId node = first; node < graph.size(); ++node) {
    if (graph.kind(node) != Kind::file) continue;
    FileRef& file = graph.file(node);
    if (file.extent.size == 0) continue;  // It is a copy of a value that the document already had.
    const auto [known, is_new] =
        by_offset.try_emplace(file.extent.offset, static_cast<std::uint32_t>(document.nested.size()));
    file.index = *known;
    if (!is_new) continue;
    const SourcePtr bytes = slice_source(source, file.extent.offset, file.extent.size);
    document.nested.push_back({file.as_text ? text_as_bytes(bytes) : bytes});
  }
  return root;
}

NodeId add_large_bytes(Document& document, SourcePtr bytes) {
  document.nested.push_back({std::move(bytes)});
  return document.graph.add_file({.index = static_cast<std::uint32_t>(document.nested.size() - 1)});
}

}  // namespace ferry::detail
