// Writes a graph as a protocol 2 pickle, without recursion. It uses only the opcodes that the default
// torch.load accepts, unless the graph holds something that they cannot express.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codec/pickle_opcodes.h"
#include "graph/graph.h"
#include "io/layout.h"

namespace ferry::detail {

struct PickleStyle {
  bool native_bytes = false;  ///< If true, bytes use protocol 3's opcode, which torch.load refuses.
  bool call_setters = true;   ///< If false, state is set with BUILD even if the object has a setter.
  std::uint8_t protocol = 2;  ///< The pickle starts by naming this.
  /// This many ids after the graph's last node stand for values of the subclass, each of which is written
  /// once.
  std::size_t extra_nodes = 0;
};

/// Describes a pickle that has been written, as the reader's limits count it.
struct PickleCounts {
  std::uint64_t opcodes = 0;
  std::uint64_t held_bytes = 0;
  /// If true, a bytes value was too long for protocol 2's text, and has an opcode of a later protocol.
  bool has_wide_bytes = false;
};

/// This class writes Python's built-in values. A subclass writes other nodes by overriding emit() and calling
/// the protected methods, whose output appears in the order of the calls. Views that are passed to those
/// methods must outlive write().
class PickleWriter {
 public:
  /// `file` is the name that error messages use.
  PickleWriter(const Graph& graph, std::string_view file, PickleStyle style = {})
      : graph_(graph), file_(file), style_(style) {}
  PickleWriter(const PickleWriter&) = delete;
  PickleWriter& operator=(const PickleWriter&) = delete;
  virtual ~PickleWriter() = default;

  /// Returns the pickle. It may be called only once.
  [[nodiscard]] std::string write(NodeId root);

  /// Does the same, but leaves the data of external() and raw() where it is.
  [[nodiscard]] Layout plan(NodeId root);

  [[nodiscard]] const PickleCounts& counts() const { return counts_; }

 protected:
  /// Pushes the value of `node`. An override must call created() as soon as the value exists.
  virtual void emit(NodeId node);

  /// Plans the bytes that external() or raw() was called for. The calls come in the order of the output.
  [[nodiscard]] virtual Layout layout_of(NodeId /*node*/) { return {}; }

  /// external() pushes the bytes of layout_of(node). raw() puts them between two opcodes, as joblib does.
  void external(NodeId node) { schedule({.what = Step::What::external, .number = node}); }
  void raw(NodeId node) { schedule({.what = Step::What::raw, .number = node}); }

  void op(Op code) { schedule({.what = Step::What::op, .number = static_cast<std::int64_t>(code)}); }
  void boolean(bool value) { op(value ? Op::newtrue : Op::newfalse); }
  void integer(std::int64_t value) { schedule({.what = Step::What::integer, .number = value}); }
  /// Pushes a number as a decimal string.
  void decimal(std::int64_t value) { schedule({.what = Step::What::decimal, .number = value}); }
  /// literal() pushes a string and global() pushes a global. Both memoize it, as it is likely to recur.
  void literal(std::string_view utf8) { schedule({.what = Step::What::literal, .name = utf8}); }
  void global(std::string_view module, std::string_view name) {
    schedule({.what = Step::What::literal, .module = module, .name = name});
  }
  void value(NodeId node) { schedule({.what = Step::What::value, .number = node}); }
  void created(NodeId node) { schedule({.what = Step::What::created, .number = node}); }
  void integers(Dims values);
  void open_tuple(std::size_t size);
  void close_tuple(std::size_t size);
  /// Fills the object on top of the stack with the items, pairs and state of `node`.
  void fill_object(NodeId node);

  [[nodiscard]] const Graph& graph() const { return graph_; }

 private:
  struct Step {
    enum class What : std::uint8_t {
      op,
      integer,
      decimal,
      literal,
      value,
      created,
      fill,
      items,
      external,
      raw
    };
    What what = What::op;
    std::uint32_t position = 0;  ///< The items of a container go on from here.
    std::int64_t number = 0;
    std::string_view module{};
    std::string_view name{};
  };
  struct Literal {
    std::string_view module;
    std::string_view name;
    std::uint32_t memo;
  };

  void count_references(NodeId root);
  void schedule(const Step& step);
  void perform(const Step& step);
  bool write_leaf(NodeId node);
  void emit_items(NodeId container, Op closing);
  void emit_some_items(NodeId container, std::uint32_t position);
  void emit_object(NodeId node);
  void emit_contents(NodeId node);
  void finish(NodeId node);

  void write_op(Op code) {
    out_ += static_cast<char>(code);
    ++counts_.opcodes;
  }
  void write_sized(Op code, std::string_view bytes);
  void write_integer(std::int64_t value);
  void write_long(std::string_view bytes);
  void write_bytes(std::string_view bytes);
  void write_external(const Layout& bytes);
  void write_raw(const Layout& bytes);
  void insert(const Layout& bytes);
  void write_bytes_header(std::uint64_t size);
  void write_global(std::string_view module, std::string_view name);
  void write_literal(std::string_view module, std::string_view name);
  void write_memo(Op narrow, Op wide, std::uint32_t index);
  std::uint32_t write_put();

  const Graph& graph_;
  std::string_view file_;
  PickleStyle style_;
  Layout planned_;             ///< This is the output up to the last external bytes.
  std::string out_;            ///< This is the output since then.
  std::vector<Step> pending_;  ///< A stack of the steps that remain.
  /// The steps that the current emit() scheduled from its first nested value on.
  std::vector<Step> deferred_;
  std::vector<std::uint8_t> references_;  ///< The number of references to each node, counted up to two.
  std::vector<std::uint32_t> memo_;       ///< Each node's memo index.
  std::vector<bool> filled_;
  std::vector<Literal> literals_;
  PickleCounts counts_;
  std::uint32_t memo_size_ = 0;
  std::uint64_t steps_left_ = 0;
};

}  // namespace ferry::detail
