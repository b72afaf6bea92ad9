#include "formats/torch/legacy_output.h"

#include "base/dtype_table.h"
#include "base/little_endian.h"
#include "codec/pickle_writer.h"
#include "formats/torch/legacy_input.h"

namespace ferry::detail {
namespace {

/// Also writes a Kind::persistent node, as the id that it holds.
class PersistentIdWriter final : public PickleWriter {
 public:
  using PickleWriter::PickleWriter;

 private:
  void emit(NodeId node) override {
    if (!graph().is(node, Kind::persistent)) return PickleWriter::emit(node);
    value(graph().items(node).front());
    op(Op::binpersid);
  }
};

}  // namespace

Layout plan_legacy_storage(const Blob& data, DType dtype, std::string_view device, std::int64_t key) {
  Graph graph;
  const std::uint64_t count = data.size() / item_size(dtype);
  const NodeId name = graph.add_string(std::to_string(key));
  const NodeId id = graph.add_tuple(
      {graph.add_string("storage"), graph.add_global("torch", facts(dtype).storage_class), name,
       graph.add_string(device), graph.add_integer(static_cast<std::int64_t>(count)), Graph::kNone});
  const std::vector<NodeId> system{graph.add_string("little_endian"), Graph::kTrue};
  std::string head;
  for (const NodeId root :
       {graph.add_bytes(Kind::big_integer, kLegacyMagic), graph.add_integer(kLegacyVersion),
        graph.add_container(Kind::dict, system), graph.add_container(Kind::persistent, {&id, 1}),
        graph.add_container(Kind::list, {&name, 1})}) {
    head += PersistentIdWriter(graph, "the output").write(root);
  }
  append_le<std::uint64_t>(head, count);
  Layout layout(std::move(head));
  layout.add_blob(data);
  return layout;
}

}  // namespace ferry::detail
