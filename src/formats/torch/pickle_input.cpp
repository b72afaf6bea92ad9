#include "formats/torch/pickle_input.h"

#include "base/fail.h"
#include "codec/joblib.h"
#include "codec/pickle_opcodes.h"
#include "codec/pickle_reader.h"
#include "formats/large_bytes.h"
#include "formats/torch/embedded_storages.h"
#include "formats/torch/lift_tensors.h"

namespace ferry::detail {

bool looks_like_pickle(std::string_view head) {
  if (head.starts_with('\x80')) {
    return head.size() == 1 || (head[1] >= 2 && static_cast<unsigned>(head[1]) <= kHighestProtocol);
  }
  // Protocols 0 and 1 have no signature, but a container or an object starts in one of these ways.
  for (const std::string_view start :
       {"(dp", "(lp", "}q", "]q", "ctorch", "ccollections\n", "ccopy_reg\n", "(ctorch"}) {
    if (head.starts_with(start)) return true;
  }
  return false;
}

void read_plain_pickle(const SourcePtr& source, Document& document) {
  Graph& graph = document.graph;
  const auto first = static_cast<NodeId>(graph.size());
  Cursor cursor(*source, document.name);
  document.format = Format::pickle;
  document.root = read_streamed_pickle(source, cursor, document,
                                       {.defer_argument_of = kLoadFromBytes, .joblib_arrays = true});
  document.trailing_bytes = cursor.remaining();
  for (NodeId node = first; node < graph.size(); ++node) {
    if (is_joblib_wrapper(graph, node)) document.format = Format::joblib;
    if (graph.kind(node) != Kind::persistent) continue;
    fail(ErrorKind::format, text("{} is a pickle whose tensor data is stored outside it.", document.name),
         "If it is the data.pkl of an unzipped checkpoint, use the original file, or zip its folder with "
         "`zip -0 -r`.");
  }
  lift_embedded_storages(document, first, source);
  lift_tensors(document, first);
}

}  // namespace ferry::detail
