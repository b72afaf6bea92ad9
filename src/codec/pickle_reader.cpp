#include "codec/pickle_reader.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_map>
#include <utility>

#include "base/big_integer.h"
#include "base/fail.h"
#include "base/limits.h"
#include "base/little_endian.h"
#include "codec/joblib.h"
#include "codec/pickle_builtins.h"
#include "codec/pickle_opcodes.h"
#include "codec/pickle_text.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kLongestName = 1U << 16U;
constexpr std::size_t kMostScatteredMemos = 200'000;

/// A value that is left in a remote or compressed file costs a request of its own, so it has to be larger.
constexpr std::uint64_t kLargeBytesOfSlowSource = 1U << 20U;
/// Python shares its shortest strings, so the text of such bytes may also serve as a string.
constexpr std::uint64_t kShortestDecodedText = 4;

/// Runs Python's pickle virtual machine, but builds graph nodes instead of objects.
class PickleMachine {
 public:
  PickleMachine(Cursor& cursor, Graph& graph, const PickleOptions& options, PickleBudget& budget)
      : cursor_(cursor),
        graph_(graph),
        options_(options),
        budget_(budget),
        first_node_(graph.size()),
        first_opcode_(budget.opcodes()) {
    small_integers_.fill(kNoNode);
  }

  NodeId run() {
    for (Op op = next_op(); op != Op::stop; op = next_op()) {
      const std::uint64_t start = cursor_.position() - 1;
      execute(op);
      used_.opcodes[static_cast<std::uint8_t>(op)] = true;
      if (options_.spans != nullptr) note_span(op, {start, cursor_.position() - start});
    }
    restore_text();
    if (options_.vocabulary != nullptr) options_.vocabulary->merge(used_);
    const NodeId root = pop();
    for (auto node = static_cast<NodeId>(first_node_); node < graph_.size(); ++node) {
      if (graph_.kind(node) == Kind::dict) merge_repeated_keys(graph_, node);
    }
    return root;
  }

 private:
  [[noreturn]] void malformed(std::string_view what) const {
    fail_damaged(cursor_.file(), text("its pickle {} (near byte {})", what, cursor_.position()));
  }

  [[noreturn]] void unsupported(std::string_view what) const {
    fail(
        ErrorKind::format, text("{} holds a pickle that {}.", cursor_.file(), what),
        "torch.save never writes this. Load it with the program that wrote it, and save it with torch.save.");
  }

  Op next_op() {
    budget_.count_opcode(graph_.size());
    return static_cast<Op>(number<std::uint8_t>());
  }

  template <typename T>
  T number() {
    return load_le<T>(cursor_.take(sizeof(T)).data());
  }

  std::string_view payload(std::uint64_t size) {
    // If the size goes past the end, "truncated" is a more useful error than the limit.
    if (size <= cursor_.remaining()) budget_.hold(size);
    return cursor_.take(size);
  }

  std::string_view read_line(std::uint64_t longest) {
    const std::string_view result = cursor_.take_line(longest);
    budget_.hold(result.size());
    return result;
  }

  template <typename T>
  T parsed(std::optional<T> value) const {
    if (!value) malformed("has a malformed number or string");
    return std::move(*value);
  }

  template <typename T>
  T number_line() {
    const std::string_view digits = read_line(kLongestName);
    T value{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    return parsed(error == std::errc() && end == digits.data() + digits.size() ? std::optional(value)
                                                                               : std::nullopt);
  }

  void note_span(Op op, Extent opcode) {
    if (op == Op::frame) return options_.spans->frames.push_back(opcode);
    const bool repeats = op == Op::binget || op == Op::long_binget || op == Op::get;
    if ((!repeats && op != Op::binunicode && op != Op::short_binunicode) || !graph_.is(top(), Kind::string))
      return;
    const NodeId original = top();
    if (repeats) graph_.replace(stack_.back() = graph_.add_integer(0), original);
    options_.spans->strings.push_back({top(), original, opcode});
  }

  // The stack

  void push(NodeId node) { stack_.push_back(node); }

  /// Returns the top `count` values, none of which may lie under a mark.
  std::span<const NodeId> peek(std::size_t count) const {
    if (stack_.size() < (marks_.empty() ? 0 : marks_.back()) + count)
      malformed("uses a value that is not there");
    return std::span(stack_).last(count);
  }

  NodeId top() const { return peek(1).front(); }

  NodeId pop() {
    const NodeId node = top();
    stack_.pop_back();
    return node;
  }

  /// Removes the last mark, and returns the number of values above it.
  std::size_t pop_mark() {
    if (marks_.empty()) malformed("closes a sequence that it never opened");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void drop(std::size_t count) { stack_.resize(stack_.size() - count); }

  void discard() {
    if (!marks_.empty() && marks_.back() == stack_.size()) {
      marks_.pop_back();
      return;
    }
    // Python's pickler discards the result of only one kind of call, the state setter `setter(object,
    // state)`.
    const NodeId call = pop();
    if (!graph_.is(call, Kind::object) || stack_.empty()) return;
    const std::span<const NodeId> args = graph_.items(graph_.object(call).args);
    if (args.size() == 2 && args[0] == stack_.back() && graph_.is(args[0], Kind::object)) {
      set_state(args[0], args[1]).setter = graph_.object(call).callable;
    }
  }

  // The memo

  void put(std::uint64_t index) {
    const NodeId node = top();
    // Picklers number the memo in sequence, so only an unusual one needs the sparse map.
    if (index > budget_.opcodes() - first_opcode_ + 255) {
      sparse_memo_[index] = node;
      if (sparse_memo_.size() > kMostScatteredMemos) malformed("numbers its values at random");
      return;
    }
    if (index >= memo_.size()) memo_.resize(index + 1, kNoNode);
    if (memo_[index] == kNoNode) ++memo_count_;
    memo_[index] = node;
  }

  void get(std::uint64_t index) {
    if (index < memo_.size() && memo_[index] != kNoNode) return push(memo_[index]);
    const auto found = sparse_memo_.find(index);
    if (found == sparse_memo_.end()) malformed("refers to a value that it never stored");
    push(found->second);
  }

  // Values

  void push_integer(std::int64_t value) {
    if (value < 0 || value >= std::ssize(small_integers_)) return push(graph_.add_integer(value));
    NodeId& shared = small_integers_.at(static_cast<std::size_t>(value));
    if (shared == kNoNode) shared = graph_.add_integer(value);
    push(shared);
  }

  void push_long(std::string_view bytes) {
    bytes = trim_big_integer(bytes);
    if (bytes.size() <= sizeof(std::int64_t)) return push_integer(small_integer(bytes));
    push(graph_.add_bytes(Kind::big_integer, bytes));
  }

  void push_decimal(Op op) {
    std::string_view digits = read_line(kLongestName);
    if (op == Op::int_text && (digits == "00" || digits == "01")) {
      return push(digits == "01" ? Graph::kTrue : Graph::kFalse);
    }
    if (digits.ends_with('L')) digits.remove_suffix(1);
    budget_.count_work(digits.size() * digits.size() / 16);  // The conversion takes quadratic time.
    push_long(parsed(big_integer_from_decimal(digits)));
  }

  void push_string(std::string_view utf8) {
    if (!is_pickle_utf8(utf8)) malformed("has text that is not UTF-8");
    push(graph_.add_string(utf8));
  }

  void push_old_string(std::string_view bytes) {
    const bool ascii =
        std::ranges::all_of(bytes, [](char c) { return static_cast<unsigned char>(c) < 0x80; });
    push(graph_.add_bytes(ascii ? Kind::string : Kind::old_string, bytes));
  }

  [[nodiscard]] bool follows_global(std::string_view name) const {
    return !stack_.empty() && graph_.is(stack_.back(), Kind::global) && graph_.bytes(stack_.back()) == name;
  }

  [[nodiscard]] bool is_cheap_to_revisit() const {
    return cursor_.source().access() == Source::Access::random;
  }

  [[nodiscard]] bool may_leave_unread(std::uint64_t size) const {
    return options_.leaves_large_bytes && size <= cursor_.remaining() &&
           size >= (is_cheap_to_revisit() ? kLargeBytes : kLargeBytesOfSlowSource);
  }

  NodeId leave_unread(FileRef file, std::uint64_t size) {
    file.extent = {cursor_.position(), size};
    cursor_.skip(size);
    budget_.leave_unread(size);
    return graph_.add_file(file);
  }

  NodeId bytes_value(Kind kind, std::uint64_t size) {
    return may_leave_unread(size) ? leave_unread({.is_bytearray = kind == Kind::bytearray}, size)
                                  : graph_.add_bytes(kind, payload(size));
  }

  /// Protocol 2 writes bytes as the call _codecs.encode(text, "latin1"). Such text becomes bytes at once, so
  /// that the graph does not hold both.
  void push_text(std::uint64_t size) {
    if (size < kShortestDecodedText || options_.spans != nullptr || !follows_global("_codecs\nencode"))
      return push_string(payload(size));
    restore_text();
    if (may_leave_unread(size) && is_cheap_to_revisit())
      return push(decoded_text_ = leave_unread({.as_text = true}, size));
    const std::string_view utf8 = payload(size);
    const std::optional<std::string> bytes = is_pickle_utf8(utf8) ? utf8_to_latin1(utf8) : std::nullopt;
    bytes ? push(decoded_text_ = graph_.add_bytes(Kind::bytes, *bytes)) : push_string(utf8);
  }

  /// Undoes that for text which has turned out to be used in another way.
  void restore_text() {
    const NodeId node = std::exchange(decoded_text_, kNoNode);
    if (node == kNoNode) return;
    std::string utf8;
    if (graph_.is(node, Kind::file)) {
      const Extent extent = graph_.file(node).extent;
      budget_.hold(extent.size);
      utf8 = read_string(cursor_.source(), extent.offset, extent.size);
    } else {
      utf8 = latin1_to_utf8(graph_.bytes(node));
    }
    push_string(utf8);
    graph_.replace(node, pop());
  }

  /// Returns the bytes if this is the call that the decoded text was waiting for, and otherwise kNoNode.
  NodeId take_decoded_text(NodeId callable, NodeId args) {
    if (decoded_text_ == kNoNode) return kNoNode;
    const std::span<const NodeId> values = graph_.items(args);
    if (values.size() == 2 && values[0] == decoded_text_ && graph_.is_string(values[1], "latin1") &&
        graph_.is_global(callable, "_codecs", "encode")) {
      return std::exchange(decoded_text_, kNoNode);
    }
    restore_text();
    return kNoNode;
  }

  void push_bytes(std::uint64_t size) {
    if (!follows_global(options_.defer_argument_of)) return push(bytes_value(Kind::bytes, size));
    push(graph_.add_extent({cursor_.position(), size}));
    cursor_.skip(size);
    budget_.leave_unread(size);
  }

  // Containers

  void collect(Kind kind, std::size_t count) {
    if (kind == Kind::dict && count % 2 != 0) malformed("has a key without a value");
    const bool empty_tuple = kind == Kind::tuple && count == 0;
    const NodeId node = empty_tuple ? Graph::kEmptyTuple : graph_.add_container(kind, peek(count));
    drop(count);
    push(node);
  }

  /// Adds the top `count` values to the list, dict or set under them, or to an object that acts as one.
  void extend(Kind kind, std::size_t count) {
    if (kind == Kind::dict && count % 2 != 0) malformed("has a key without a value");
    NodeId target = peek(count + 1).front();
    if (graph_.is(target, Kind::object) && kind != Kind::set) {
      NodeId& contents = kind == Kind::list ? graph_.object(target).items : graph_.object(target).pairs;
      if (contents == kNoNode) contents = graph_.add_container(kind);
      target = contents;
    }
    if (!graph_.is(target, kind)) malformed(text("adds items to a {}", type_name(graph_, target)));
    graph_.append(target, peek(count));
    drop(count);
  }

  // Classes and calls

  NodeId global(std::string_view module, std::string_view name) {
    const auto is_name = [](std::string_view part) {
      return !part.empty() && part.size() <= kLongestName && part.find('\n') == std::string_view::npos &&
             is_utf8(part);
    };
    if (!is_name(module) || !is_name(name) || name.starts_with('.')) malformed("has a malformed class name");
    if (std::ranges::count(name, '.') > kMaxClassNesting)
      fail_limit(cursor_.file(), text("it names a class within more than {} others", kMaxClassNesting));
    std::tie(module, name) = python3_name(module, name);
    budget_.copy(module.size() + name.size());
    const NodeId node = graph_.add_global(module, name);
    if (!used_.globals.contains(graph_.bytes(node))) used_.globals.emplace(graph_.bytes(node));
    return node;
  }

  NodeId global_from_lines() {
    const std::string module(read_line(kLongestName));
    return global(module, read_line(kLongestName));
  }

  void push_global_from_stack() {
    const NodeId name = pop();
    const NodeId module = pop();
    if (!graph_.is(name, Kind::string) || !graph_.is(module, Kind::string))
      malformed("has a malformed class name");
    push(global(graph_.bytes(module), graph_.bytes(name)));
  }

  void call(Object::Call how, NodeId kwargs = kNoNode) {
    const NodeId args = pop();
    const NodeId callable = pop();
    if (!graph_.is(args, Kind::tuple) || (kwargs != kNoNode && !graph_.is(kwargs, Kind::dict))) {
      malformed("makes a call without a list of arguments");
    }
    if (!graph_.is(callable, Kind::global) && !graph_.is(callable, Kind::object) &&
        !graph_.is(callable, Kind::persistent)) {
      malformed(text("calls a {}", type_name(graph_, callable)));
    }
    NodeId folded = kNoNode;
    if (how == Object::Call::reduce && (folded = take_decoded_text(callable, args)) == kNoNode) {
      std::uint64_t copied = 0;
      folded = fold_builtin_call(graph_, callable, args, copied);
      if (copied != 0) budget_.copy(copied);
    }
    push(folded != kNoNode ? folded : graph_.add_object({how, callable, args, kwargs}));
  }

  /// Builds an instance of a Python 2 old-style class. The top `count` values are the arguments.
  void instantiate(std::size_t count) {
    collect(Kind::tuple, count);
    call(count == 0 ? Object::Call::newobj : Object::Call::reduce);
  }

  void instantiate_named() {
    const std::size_t count = pop_mark();
    stack_.insert(stack_.end() - static_cast<std::ptrdiff_t>(count), global_from_lines());
    instantiate(count);
  }

  void instantiate_marked() {
    const std::size_t count = pop_mark();
    if (count == 0) malformed("makes an object without a class");
    instantiate(count - 1);
  }

  Object& set_state(NodeId target, NodeId state) {
    if (!graph_.is(target, Kind::object)) {
      fail(ErrorKind::unsafe,
           text("{} tries to set attributes on {}, which is not an object of its own.", cursor_.file(),
                type_name(graph_, target)),
           "No pickler writes that: the file is damaged, or was made to run code. Do not load it.");
    }
    Object& object = graph_.object(target);
    if (object.state != kNoNode) unsupported("sets one object's state twice");
    object.state = state;
    return object;
  }

  void build() {
    const NodeId state = pop();
    set_state(top(), state);
    if (options_.joblib_arrays && is_joblib_wrapper(graph_, graph_.object(top()).callable))
      read_joblib_array();
  }

  /// Replaces the wrapper on the stack by the array that follows it in the file.
  void read_joblib_array() {
    const std::optional<JoblibArray> array = describe_joblib_array(graph_, pop());
    if (!array) malformed("describes an array in a way that joblib does not");
    if (!array->nbytes) {  // An array of objects is a pickle of its own.
      PickleOptions options = options_;
      options.joblib_arrays = false;
      return push(PickleMachine(cursor_, graph_, options, budget_).run());
    }
    if (array->is_padded) cursor_.skip(number<std::uint8_t>());
    push(add_joblib_array(graph_, *array, bytes_value(Kind::bytes, *array->nbytes)));
  }

  void push_persistent() {
    if (!options_.ids_are_nodes) return collect(Kind::persistent, 1);
    const NodeId id = pop();
    if (!graph_.is(id, Kind::integer) || static_cast<std::size_t>(graph_.integer(id)) >= first_node_)
      malformed("has an unknown persistent id");
    push(static_cast<NodeId>(graph_.integer(id)));
  }

  void check_protocol(unsigned protocol) const {
    if (protocol > kHighestProtocol) unsupported(text("uses the unknown protocol {}", protocol));
  }

  void execute(Op op) {
    switch (op) {
      case Op::proto: return check_protocol(number<std::uint8_t>());
      case Op::frame: return cursor_.skip(sizeof(std::uint64_t));
      case Op::mark: return marks_.push_back(static_cast<std::uint32_t>(stack_.size()));
      case Op::pop: return discard();
      case Op::pop_mark: return drop(pop_mark());
      case Op::dup: return push(top());

      case Op::none: return push(Graph::kNone);
      case Op::newtrue: return push(Graph::kTrue);
      case Op::newfalse: return push(Graph::kFalse);
      case Op::int_text:
      case Op::long_text: return push_decimal(op);
      case Op::binint: return push_integer(number<std::int32_t>());
      case Op::binint1: return push_integer(number<std::uint8_t>());
      case Op::binint2: return push_integer(number<std::uint16_t>());
      case Op::long1: return push_long(payload(number<std::uint8_t>()));
      case Op::long4: return push_long(payload(number<std::uint32_t>()));
      case Op::float_text: return push(graph_.add_real(number_line<double>()));
      case Op::binfloat:
        return push(graph_.add_real(std::bit_cast<double>(__builtin_bswap64(number<std::uint64_t>()))));

      case Op::string: return push_old_string(parsed(decode_string_literal(read_line(kMaxPickleBytes))));
      case Op::binstring: return push_old_string(payload(number<std::uint32_t>()));
      case Op::short_binstring: return push_old_string(payload(number<std::uint8_t>()));
      case Op::unicode: return push_string(parsed(decode_raw_unicode(read_line(kMaxPickleBytes / 2))));
      case Op::binunicode: return push_text(number<std::uint32_t>());
      case Op::short_binunicode: return push_string(payload(number<std::uint8_t>()));
      case Op::binunicode8: return push_string(payload(number<std::uint64_t>()));
      case Op::binbytes: return push_bytes(number<std::uint32_t>());
      case Op::short_binbytes: return push_bytes(number<std::uint8_t>());
      case Op::binbytes8: return push_bytes(number<std::uint64_t>());
      case Op::bytearray8: return push(bytes_value(Kind::bytearray, number<std::uint64_t>()));
      case Op::next_buffer:
      case Op::readonly_buffer: unsupported("keeps its data in buffers outside the file");

      case Op::tuple: return collect(Kind::tuple, pop_mark());
      case Op::empty_tuple: return collect(Kind::tuple, 0);
      case Op::tuple1: return collect(Kind::tuple, 1);
      case Op::tuple2: return collect(Kind::tuple, 2);
      case Op::tuple3: return collect(Kind::tuple, 3);
      case Op::list: return collect(Kind::list, pop_mark());
      case Op::empty_list: return collect(Kind::list, 0);
      case Op::append: return extend(Kind::list, 1);
      case Op::appends: return extend(Kind::list, pop_mark());
      case Op::dict: return collect(Kind::dict, pop_mark());
      case Op::empty_dict: return collect(Kind::dict, 0);
      case Op::setitem: return extend(Kind::dict, 2);
      case Op::setitems: return extend(Kind::dict, pop_mark());
      case Op::empty_set: return collect(Kind::set, 0);
      case Op::additems: return extend(Kind::set, pop_mark());
      case Op::frozenset: return collect(Kind::frozenset, pop_mark());

      case Op::get: return get(number_line<std::uint64_t>());
      case Op::binget: return get(number<std::uint8_t>());
      case Op::long_binget: return get(number<std::uint32_t>());
      case Op::put: return put(number_line<std::uint64_t>());
      case Op::binput: return put(number<std::uint8_t>());
      case Op::long_binput: return put(number<std::uint32_t>());
      case Op::memoize: return put(memo_count_);

      case Op::global: return push(global_from_lines());
      case Op::stack_global: return push_global_from_stack();
      case Op::ext1:
      case Op::ext2:
      case Op::ext4: unsupported("names a class by a number that only its writer knows");
      case Op::reduce: return call(Object::Call::reduce);
      case Op::newobj: return call(Object::Call::newobj);
      case Op::newobj_ex: return call(Object::Call::newobj, pop());
      case Op::inst: return instantiate_named();
      case Op::obj: return instantiate_marked();
      case Op::build: return build();
      case Op::persid: push_string(read_line(kLongestName)); [[fallthrough]];
      case Op::binpersid: return push_persistent();
      case Op::stop: return;
    }
    malformed(text("has the unknown opcode 0x{:02x}", static_cast<unsigned>(op)));
  }

  Cursor& cursor_;
  Graph& graph_;
  const PickleOptions& options_;
  PickleBudget& budget_;
  std::size_t first_node_;
  std::uint64_t first_opcode_;  ///< A pickle within another goes on with that one's budget.
  std::vector<NodeId> stack_;
  std::vector<std::uint32_t> marks_;
  std::vector<NodeId> memo_;
  std::unordered_map<std::uint64_t, NodeId> sparse_memo_;
  std::uint64_t memo_count_ = 0;
  PickleVocabulary used_;
  std::array<NodeId, 256> small_integers_{};
  NodeId decoded_text_ = kNoNode;  ///< This text was made bytes, and its call has not come yet.
};

}  // namespace

NodeId read_pickle(Cursor& cursor, Graph& graph, const PickleOptions& options) {
  PickleBudget budget(cursor, options.limits);
  return PickleMachine(cursor, graph, options, budget).run();
}

}  // namespace ferry::detail
