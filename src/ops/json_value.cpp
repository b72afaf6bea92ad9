#include "ops/json_value.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "base/big_integer.h"
#include "codec/pickle_builtins.h"
#include "codec/python_json.h"

namespace ferry::detail {
namespace {

class JsonValueBuilder final : public nlohmann::json::json_sax_t {
 public:
  JsonValueBuilder(Graph& graph, NodeId old) : graph_(graph), old_(old) {}

  std::optional<NodeId> build(std::string_view json) {
    std::string strict(json);
    quote_bare_floats(strict);
    bool in_string = false;
    for (std::size_t at = 0; at < strict.size(); ++at) {
      if (strict[at] == '"' && (in_string = !in_string)) was_bare_.push_back(json[at] != '"');
      if (strict[at] == '\\') ++at;
    }
    // The parser would take a NUL for the end of its input.
    const bool is_valid =
        json.find('\0') == std::string_view::npos && nlohmann::json::sax_parse(strict, this);
    return is_valid ? std::optional(result_) : std::nullopt;
  }

  bool null() override { return add(Graph::kNone); }
  bool boolean(bool flag) override { return add(flag ? Graph::kTrue : Graph::kFalse); }
  bool number_integer(std::int64_t number) override {
    return add(replaces(Kind::real) ? graph_.add_real(static_cast<double>(number))
                                    : graph_.add_integer(number));
  }
  bool number_unsigned(std::uint64_t number) override {
    return std::in_range<std::int64_t>(number)
               ? number_integer(static_cast<std::int64_t>(number))
               : number_float(static_cast<double>(number), std::to_string(number));
  }
  bool number_float(double number, const std::string& digits) override {
    const bool is_integer =
        !replaces(Kind::real) && digits.find_first_not_of("-0123456789") == std::string::npos;
    const std::optional<std::string> big = is_integer ? big_integer_from_decimal(digits) : std::nullopt;
    return add(big ? graph_.add_bytes(Kind::big_integer, *big) : graph_.add_real(number));
  }
  bool string(std::string& content) override {
    if (!was_bare_.at(strings_++)) return add(graph_.add_string(content));
    using Limits = std::numeric_limits<double>;
    if (content.starts_with('N')) return add(graph_.add_real(Limits::quiet_NaN()));
    return add(graph_.add_real(content.starts_with('-') ? -Limits::infinity() : Limits::infinity()));
  }
  bool key(std::string& name) override { return !was_bare_.at(strings_++) && add(graph_.add_string(name)); }
  bool start_object(std::size_t /*size*/) override { return open(Kind::dict); }
  bool start_array(std::size_t /*size*/) override {
    return open(replaces(Kind::tuple) ? Kind::tuple : Kind::list);
  }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool binary(nlohmann::json::binary_t& /*bytes*/) override { return false; }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  struct Container {
    Kind kind;
    NodeId old;
    std::vector<NodeId> items{};
  };

  /// Returns the old value whose place the next one takes, or kNoNode.
  [[nodiscard]] NodeId counterpart() const {
    if (open_.empty()) return old_;
    const Container& parent = open_.back();
    if (parent.kind == Kind::dict) return graph_.find(parent.old, graph_.bytes(parent.items.back()));
    const bool has_item =
        graph_.is(parent.old, parent.kind) && parent.items.size() < graph_.items(parent.old).size();
    return has_item ? graph_.items(parent.old)[parent.items.size()] : kNoNode;
  }

  [[nodiscard]] bool replaces(Kind kind) const { return graph_.is(counterpart(), kind); }

  bool add(NodeId node) {
    if (open_.empty()) {
      result_ = node;
    } else {
      open_.back().items.push_back(node);
    }
    return true;
  }

  bool open(Kind kind) {
    open_.push_back({kind, counterpart()});
    return true;
  }

  bool close() {
    const NodeId node = graph_.add_container(open_.back().kind, open_.back().items);
    if (graph_.is(node, Kind::dict)) merge_repeated_keys(graph_, node);
    open_.pop_back();
    return add(node);
  }

  Graph& graph_;
  NodeId old_;
  NodeId result_ = kNoNode;
  std::vector<Container> open_;
  std::vector<bool> was_bare_;  ///< For each string, this is true if it stands for NaN or an infinity.
  std::size_t strings_ = 0;
};

}  // namespace

std::optional<NodeId> add_json_value(Graph& graph, std::string_view json, NodeId old) {
  return JsonValueBuilder(graph, old).build(json);
}

}  // namespace ferry::detail
