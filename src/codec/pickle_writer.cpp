#include "codec/pickle_writer.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/big_integer.h"
#include "base/fail.h"
#include "base/limits.h"
#include "base/little_endian.h"
#include "codec/joblib.h"
#include "codec/pickle_text.h"
#include "graph/values.h"
#include "io/sources/latin1.h"
#include "io/sources/layout_source.h"

namespace ferry::detail {
namespace {

constexpr std::uint32_t kNotWritten = std::numeric_limits<std::uint32_t>::max();
constexpr std::size_t kMaxLiterals = 64;
/// A long container is scheduled in batches, so that its pending steps take little memory.
constexpr std::uint32_t kItemsPerBatch = 1024;

}  // namespace

std::string PickleWriter::write(NodeId root) {
  Layout layout = plan(root);
  return layout.blobs().empty() ? std::move(layout).take_literals() : read_layout(file_, layout);
}

Layout PickleWriter::plan(NodeId root) {
  count_references(root);
  memo_.assign(graph_.size() + style_.extra_nodes, kNotWritten);
  filled_.assign(graph_.size(), false);
  write_op(Op::proto);
  append_le<std::uint8_t>(out_, style_.protocol);
  pending_.push_back({.what = Step::What::value, .number = root});
  while (!pending_.empty()) {
    const Step step = pending_.back();
    pending_.pop_back();
    if (step.what != Step::What::value) {
      perform(step);
    } else if (const auto node = static_cast<NodeId>(step.number); !write_leaf(node)) {
      emit(node);
    }
    pending_.insert(pending_.end(), deferred_.rbegin(), deferred_.rend());
    deferred_.clear();
  }
  write_op(Op::stop);
  counts_.held_bytes += planned_.literals().size() + out_.size();
  if (planned_.size() == 0) return Layout(std::move(out_));
  planned_.add_bytes(out_);
  return std::move(planned_);
}

void PickleWriter::count_references(NodeId root) {
  references_.assign(graph_.size(), 0);
  std::vector<NodeId> pending{root};
  // A tuple in a cycle is written once for each way into it, which a crafted graph can make quadratic. So the
  // number of steps is limited in proportion to the size of the graph.
  steps_left_ = 1U << 20U;
  std::uint64_t room = 0;
  while (!pending.empty()) {
    const NodeId node = pending.back();
    pending.pop_back();
    steps_left_ += graph_.is(node, Kind::tensor) ? 4 * kMaxDimensions : 16;
    room += 5;
    if (references_[node] == 0) {
      graph_.references(node, pending);
      const Kind kind = graph_.kind(node);
      room += kind == Kind::tensor ? 100 : 10;
      if (kind > Kind::real && kind <= Kind::global)
        room += graph_.bytes(node).size() * (kind == Kind::bytes && !style_.native_bytes ? 2 : 1);
    }
    if (references_[node] < 2) ++references_[node];
  }
  // A string that grows is held twice while it is copied. Unused room costs only address space.
  out_.reserve(room);
}

void PickleWriter::schedule(const Step& step) {
  if (steps_left_-- == 0) fail_limit(file_, "its cycles of tuples are too tangled to write");
  if (deferred_.empty() && step.what != Step::What::fill && step.what != Step::What::items) {
    if (step.what != Step::What::value) return perform(step);
    if (write_leaf(static_cast<NodeId>(step.number))) return;
  }
  deferred_.push_back(step);
}

void PickleWriter::perform(const Step& step) {
  switch (step.what) {
    case Step::What::op: return write_op(static_cast<Op>(step.number));
    case Step::What::integer: return write_integer(step.number);
    case Step::What::decimal: return write_sized(Op::binunicode, std::to_string(step.number));
    case Step::What::literal: return write_literal(step.module, step.name);
    case Step::What::created: return finish(static_cast<NodeId>(step.number));
    case Step::What::fill: return emit_contents(static_cast<NodeId>(step.number));
    case Step::What::items: return emit_some_items(static_cast<NodeId>(step.number), step.position);
    case Step::What::external: return write_external(layout_of(static_cast<NodeId>(step.number)));
    case Step::What::raw: return write_raw(layout_of(static_cast<NodeId>(step.number)));
    case Step::What::value: return;
  }
}

void PickleWriter::finish(NodeId node) {
  if (memo_[node] != kNotWritten) {
    // The node was already created by a cycle through its own arguments. Python keeps that first copy, and so
    // does this.
    write_op(Op::pop);
    write_memo(Op::binget, Op::long_binget, memo_[node]);
  } else if (node >= graph_.size() || references_[node] > 1 || graph_.is(node, Kind::object) ||
             graph_.is(node, Kind::list) || graph_.is(node, Kind::dict)) {
    // A mutable value is memoized even if only one node refers to it, since that node may be written twice.
    memo_[node] = write_put();
  }
}

/// Writes `node` and returns true if it is memoized or has no nested values.
bool PickleWriter::write_leaf(NodeId node) {
  if (memo_[node] != kNotWritten) {
    write_memo(Op::binget, Op::long_binget, memo_[node]);
    return true;
  }
  if (node >= graph_.size()) return false;
  switch (graph_.kind(node)) {
    case Kind::none: write_op(Op::none); return true;
    case Kind::boolean: write_op(node == Graph::kTrue ? Op::newtrue : Op::newfalse); return true;
    case Kind::integer: write_integer(graph_.integer(node)); return true;
    case Kind::real:
      write_op(Op::binfloat);
      append_le<double>(out_, __builtin_bswap64(std::bit_cast<std::uint64_t>(graph_.real(node))));
      return true;
    case Kind::big_integer: write_long(graph_.bytes(node)); break;
    case Kind::string: write_sized(Op::binunicode, graph_.bytes(node)); break;
    case Kind::old_string:
      write_sized(graph_.bytes(node).size() < 256 ? Op::short_binstring : Op::binstring, graph_.bytes(node));
      break;
    case Kind::bytes: write_bytes(graph_.bytes(node)); break;
    case Kind::bytearray:
      write_literal("builtins", "bytearray");
      write_bytes(graph_.bytes(node));
      write_op(Op::tuple1);
      write_op(Op::reduce);
      break;
    default: return false;
  }
  finish(node);
  return true;
}

void PickleWriter::emit(NodeId node) {
  switch (const Kind kind = graph_.kind(node)) {
    case Kind::global:
      write_global(graph_.global_module(node), graph_.global_name(node));
      return created(node);
    case Kind::tuple:
      open_tuple(graph_.items(node).size());
      emit_some_items(node, 0);
      close_tuple(graph_.items(node).size());
      if (node != Graph::kEmptyTuple) created(node);
      return;
    case Kind::list:
    case Kind::dict:
      op(kind == Kind::list ? Op::empty_list : Op::empty_dict);
      created(node);
      return emit_items(node, kind == Kind::list ? Op::appends : Op::setitems);
    case Kind::set:
    case Kind::frozenset:
      global("builtins", kind == Kind::set ? "set" : "frozenset");
      op(Op::empty_list);
      emit_items(node, Op::appends);
      op(Op::tuple1);
      op(Op::reduce);
      return created(node);
    case Kind::object: return emit_object(node);
    case Kind::file:
      if (graph_.file(node).is_bytearray) global("builtins", "bytearray");
      external(node);
      if (graph_.file(node).is_bytearray) {
        op(Op::tuple1);
        op(Op::reduce);
      }
      return created(node);
    default: fail_damaged(file_, text("it holds a {} where none can be", type_name(graph_, node)));
  }
}

void PickleWriter::emit_items(NodeId container, Op closing) {
  if (container == kNoNode || graph_.items(container).empty()) return;
  op(Op::mark);
  emit_some_items(container, 0);
  op(closing);
}

void PickleWriter::emit_some_items(NodeId container, std::uint32_t position) {
  const std::span<const NodeId> rest = graph_.items(container).subspan(position);
  for (const NodeId item : rest.first(std::min<std::size_t>(rest.size(), kItemsPerBatch))) value(item);
  if (rest.size() > kItemsPerBatch)
    schedule({.what = Step::What::items, .position = position + kItemsPerBatch, .number = container});
}

void PickleWriter::emit_object(NodeId node) {
  const Object& object = graph_.object(node);
  value(object.callable);
  value(object.args);
  if (object.kwargs != kNoNode) {
    value(object.kwargs);
    op(Op::newobj_ex);
  } else {
    op(object.call == Object::Call::newobj ? Op::newobj : Op::reduce);
  }
  created(node);
  fill_object(node);
}

void PickleWriter::fill_object(NodeId node) { schedule({.what = Step::What::fill, .number = node}); }

void PickleWriter::emit_contents(NodeId node) {
  if (filled_[node]) return;
  filled_[node] = true;
  const Object& object = graph_.object(node);
  emit_items(object.items, Op::appends);
  emit_items(object.pairs, Op::setitems);
  if (object.state == kNoNode) return;
  if (object.setter == kNoNode || !style_.call_setters) {
    value(object.state);
    return op(Op::build);
  }
  for (const NodeId part : {object.setter, node, object.state}) value(part);
  for (const Op code : {Op::tuple2, Op::reduce, Op::pop}) op(code);
}

void PickleWriter::open_tuple(std::size_t size) {
  if (size > 3) op(Op::mark);
}

void PickleWriter::close_tuple(std::size_t size) {
  op(size == 0   ? Op::empty_tuple
     : size == 1 ? Op::tuple1
     : size == 2 ? Op::tuple2
     : size == 3 ? Op::tuple3
                 : Op::tuple);
}

void PickleWriter::integers(Dims values) {
  open_tuple(values.size());
  for (const std::int64_t number : values) integer(number);
  close_tuple(values.size());
}

void PickleWriter::insert(const Layout& bytes) {
  planned_.add_bytes(out_);
  planned_.append(bytes);
  out_.clear();
}

void PickleWriter::write_bytes_header(std::uint64_t size) {
  counts_.has_wide_bytes = counts_.has_wide_bytes || !style_.native_bytes;
  const bool wide = size > kMaxStringBytes;
  write_op(wide ? Op::binbytes8 : Op::binbytes);
  wide ? append_le<std::uint64_t>(out_, size) : append_le<std::uint32_t>(out_, size);
}

void PickleWriter::write_external(const Layout& bytes) {
  Layout utf8;
  if (!style_.native_bytes && bytes.size() <= kMaxStringBytes)
    utf8.add_blob(whole_blob(bytes_as_text(layout_source(std::string(file_), bytes))));
  if (utf8.blobs().empty() || utf8.size() > kMaxStringBytes) {
    write_bytes_header(bytes.size());
    return insert(bytes);
  }
  counts_.held_bytes += utf8.size();
  write_literal("_codecs", "encode");
  write_op(Op::binunicode);
  append_le<std::uint32_t>(out_, utf8.size());
  insert(utf8);
  write_literal({}, "latin1");
  write_op(Op::tuple2);
  write_op(Op::reduce);
}

void PickleWriter::write_raw(const Layout& bytes) {
  const std::uint64_t padding = kJoblibAlignment - (planned_.size() + out_.size() + 1) % kJoblibAlignment;
  append_le<std::uint8_t>(out_, padding);
  out_.append(padding, '\xff');
  insert(bytes);
}

void PickleWriter::write_sized(Op code, std::string_view bytes) {
  write_op(code);
  if (code == Op::long1 || code == Op::short_binstring) {
    append_le<std::uint8_t>(out_, bytes.size());
  } else {
    append_le<std::uint32_t>(out_, bytes.size());
  }
  out_ += bytes;
}

void PickleWriter::write_integer(std::int64_t value) {
  const auto bits = static_cast<std::uint64_t>(value);
  if (bits <= std::numeric_limits<std::uint8_t>::max()) {
    write_op(Op::binint1);
    append_le<std::uint8_t>(out_, bits);
  } else if (bits <= std::numeric_limits<std::uint16_t>::max()) {
    write_op(Op::binint2);
    append_le<std::uint16_t>(out_, bits);
  } else if (value == static_cast<std::int32_t>(value)) {
    write_op(Op::binint);
    append_le<std::int32_t>(out_, bits);
  } else {
    write_long(trim_big_integer({reinterpret_cast<const char*>(&value), sizeof value}));
  }
}

void PickleWriter::write_long(std::string_view bytes) {
  write_sized(bytes.size() < 256 ? Op::long1 : Op::long4, bytes);
}

void PickleWriter::write_bytes(std::string_view bytes) {
  const std::string utf8 = style_.native_bytes ? std::string() : latin1_to_utf8(bytes);
  if (style_.native_bytes || utf8.size() > kMaxStringBytes) {
    write_bytes_header(bytes.size());
    out_ += bytes;
    return;
  }
  write_literal("_codecs", "encode");
  write_sized(Op::binunicode, utf8);
  write_literal({}, "latin1");
  write_op(Op::tuple2);
  write_op(Op::reduce);
}

void PickleWriter::write_global(std::string_view module, std::string_view name) {
  // Before protocol 4 a nested class is written as getattr(Outer, "Inner").
  for (const char c : name) {
    if (c == '.') write_literal("builtins", "getattr");
  }
  std::size_t dot = name.find('.');
  write_op(Op::global);
  out_.append(module).append("\n").append(name.substr(0, dot)).append("\n");
  while (dot != std::string_view::npos) {
    name.remove_prefix(dot + 1);
    dot = name.find('.');
    write_sized(Op::binunicode, name.substr(0, dot));
    write_op(Op::tuple2);
    write_op(Op::reduce);
  }
}

void PickleWriter::write_literal(std::string_view module, std::string_view name) {
  for (const Literal& known : literals_) {
    if (known.name == name && known.module == module)
      return write_memo(Op::binget, Op::long_binget, known.memo);
  }
  if (module.empty()) {
    write_sized(Op::binunicode, name);
  } else {
    write_global(module, name);
  }
  if (literals_.size() < kMaxLiterals) literals_.push_back({module, name, write_put()});
}

void PickleWriter::write_memo(Op narrow, Op wide, std::uint32_t index) {
  write_op(index < 256 ? narrow : wide);
  if (index < 256) {
    append_le<std::uint8_t>(out_, index);
  } else {
    append_le<std::uint32_t>(out_, index);
  }
}

std::uint32_t PickleWriter::write_put() {
  write_memo(Op::binput, Op::long_binput, memo_size_);
  return memo_size_++;
}

}  // namespace ferry::detail
