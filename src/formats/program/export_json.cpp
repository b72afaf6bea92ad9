#include "formats/program/export_json.h"

#include <iterator>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/devices.h"
#include "base/fail.h"
#include "base/limits.h"
#include "codec/python_json.h"
#include "formats/program/script_code.h"

namespace ferry::detail {
namespace {

/// Publishes how far the parser has read, which its events do not say.
struct TrackedIterator {
  // NOLINTBEGIN(readability-identifier-naming): the standard library's names.
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;
  // NOLINTEND(readability-identifier-naming)

  const char* at;
  std::size_t* consumed;

  reference operator*() const { return *at; }
  TrackedIterator& operator++() {
    ++at;
    ++*consumed;
    return *this;
  }
  bool operator==(const TrackedIterator& other) const { return at == other.at; }
};

}  // namespace

/// Receives the SAX parser's events. Returning false stops the parser.
class ExportJson::Events {
 public:
  using Json = nlohmann::json;

  Events(ExportJson& out, std::string_view json, std::string_view file)
      : out_(out), graph_(out.graph_), json_(json), file_(file) {}

  bool parse() {
    return Json::sax_parse(TrackedIterator{json_.data(), &consumed_},
                           TrackedIterator{json_.data() + json_.size(), &consumed_}, this);
  }
  [[nodiscard]] std::size_t consumed() const { return consumed_; }

  bool null() { return add(Graph::kNone); }
  bool boolean(bool value) { return add(value ? Graph::kTrue : Graph::kFalse); }
  bool number_integer(std::int64_t value) { return add(graph_.add_integer(value)); }
  bool number_unsigned(std::uint64_t value) {
    return value <= std::numeric_limits<std::int64_t>::max()
               ? number_integer(static_cast<std::int64_t>(value))
               : add(graph_.add_string(std::to_string(value)));
  }
  bool number_float(double value, const std::string& /*text*/) { return add(graph_.add_real(value)); }

  bool string(std::string& value) {
    if (!open_.empty() && open_.back().ignored) return add(Graph::kNone);
    const NodeId node = graph_.add_string(value);
    const std::size_t start = consumed_ - 1 - value.size();
    if (!follows_key("as_string") || open_.size() < 4 || !known_device(value) ||
        json_.substr(start - 1, value.size() + 1) != '"' + value)
      return add(node);
    // An operator may be given its device as text: {"name": "device", "arg": {"as_string": "cuda:3"}}.
    const Open& owner = open_[open_.size() - 4];
    const bool starts_autocast = has_member(owner, "target", "torch.ops.higher_order.wrap_with_autocast") ||
                                 has_member(owner, "target", "torch.amp.autocast_mode._enter_autocast");
    if (starts_autocast || has_member(open_[open_.size() - 2], "name", "device")) {
      add_device(node, {.range = {start, value.size()},
                        .saved = Device::from_tag(value),
                        .spelling = starts_autocast ? Patch::Spelling::type : Patch::Spelling::name});
    }
    return add(node);
  }

  bool key(std::string& name) {
    auto known = keys_.find(name);
    if (known == keys_.end()) {
      const NodeId node = graph_.add_string(name);
      known = keys_.emplace(graph_.bytes(node), node).first;
    }
    return add(known->second);
  }

  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }
  bool end_array() { return add(close(Kind::list)); }

  bool end_object() {
    const std::size_t start = open_.back().start;
    const NodeId dict = close(Kind::dict);
    const std::string_view type = out_.string(dict, "type");
    const bool may_be_device = follows_key("device") || follows_key("as_device") || follows_key("$value");
    if (!may_be_device || type.empty()) return add(dict);
    const NodeId index = out_.find(dict, "index", Kind::integer);
    const std::string tag = index == kNoNode ? std::string(type) : text("{}:{}", type, graph_.integer(index));
    if (!is_plain_tag(tag) || graph_.items(dict).size() > 4 || last_device_ > start) return false;
    add_device(dict, {.range = {start, consumed_ - start},
                      .saved = Device::from_tag(tag),
                      .spelling = Patch::Spelling::json});
    return add(dict);
  }

  static bool binary(Json::binary_t& /*value*/) { return false; }
  static bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                          const Json::exception& /*error*/) {
    return false;
  }

 private:
  struct Open {
    std::size_t start;       ///< This is the offset of its opening bracket.
    std::size_t first_item;  ///< Its items lie in `items_` from here on.
    bool ignored;
  };

  [[nodiscard]] bool follows_key(std::string_view key) const {
    return !open_.empty() && json_[open_.back().start] == '{' && graph_.is_string(items_.back(), key);
  }

  /// Returns true if the first member of an open dict has this key and, unless it is empty, this value.
  [[nodiscard]] bool has_member(const Open& dict, std::string_view key, std::string_view value = {}) const {
    return items_.size() >= dict.first_item + 2 && graph_.is_string(items_[dict.first_item], key) &&
           graph_.is(items_[dict.first_item + 1], Kind::string) &&
           (value.empty() || graph_.is_string(items_[dict.first_item + 1], value));
  }

  bool open() {
    if (open_.size() >= kMaxCodeNesting) fail_limit(file_, "its JSON is nested too deeply");
    const bool ignored = !open_.empty() && (open_.back().ignored ||
                                            (follows_key("metadata") && has_member(open_.back(), "target")));
    open_.push_back({consumed_ - 1, items_.size(), ignored});
    return true;
  }

  NodeId close(Kind kind) {
    const Open last = open_.back();
    const NodeId node =
        last.ignored ? Graph::kNone : graph_.add_container(kind, std::span(items_).subspan(last.first_item));
    items_.resize(last.first_item);
    open_.pop_back();
    return node;
  }

  bool add(NodeId node) {
    if (++values_ > 2 * kMaxNodes)
      fail_limit(file_, text("its JSON has more than {}", counted(2 * kMaxNodes, "value")));
    items_.push_back(out_.root_ = node);
    return true;
  }

  void add_device(NodeId node, Patch patch) {
    if (out_.devices_.size() >= kMaxCodeDevices)
      fail_limit(file_, text("its graph names more than {}", counted(kMaxCodeDevices, "device")));
    last_device_ = patch.range.offset;
    out_.devices_.emplace(node, std::move(patch));
  }

  ExportJson& out_;
  Graph& graph_;
  std::string_view json_;
  std::string_view file_;
  std::size_t consumed_ = 0;
  std::size_t last_device_ = 0;
  std::uint64_t values_ = 0;
  std::vector<Open> open_;
  std::vector<NodeId> items_;
  std::unordered_map<std::string_view, NodeId> keys_;
};

ExportJson::ExportJson(std::string json, std::string_view file, std::string_view record) {
  quote_bare_floats(json);
  Events events(*this, json, file);
  if (!events.parse() || !graph_.is(root_, Kind::dict))
    fail_damaged(file, text("the JSON of its record {} is malformed near byte {}", escaped(record),
                            events.consumed()));
}

NodeId ExportJson::find(NodeId dict, std::string_view key, Kind kind) const {
  const NodeId value = graph_.is(dict, Kind::dict) ? graph_.find(dict, key) : kNoNode;
  return graph_.is(value, kind) ? value : kNoNode;
}

std::string_view ExportJson::string(NodeId dict, std::string_view key) const {
  const NodeId value = find(dict, key, Kind::string);
  return value == kNoNode ? std::string_view() : graph_.bytes(value);
}

const Patch* ExportJson::device(NodeId node) const {
  const auto found = devices_.find(node);
  return found == devices_.end() ? nullptr : &found->second;
}

std::string_view ExportJson::operator_name(NodeId node) const {
  const std::string_view target = string(node, "target");
  if (target.empty()) return {};
  // In older files, only a node's outputs had names.
  std::string_view name = string(node, "name");
  if (const NodeId outputs = find(node, "outputs", Kind::list);
      name.empty() && outputs != kNoNode && !graph_.items(outputs).empty())
    name = string(find(graph_.items(outputs).front(), "as_tensor", Kind::dict), "name");
  return (name.empty() ? target : name).substr(0, 128);
}

}  // namespace ferry::detail
