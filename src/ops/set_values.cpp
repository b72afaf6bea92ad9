#include "ops/set_values.h"

#include <algorithm>
#include <set>

#include "base/devices.h"
#include "base/fail.h"
#include "base/table.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/input.h"
#include "graph/children.h"
#include "graph/program.h"
#include "graph/selection.h"
#include "graph/values.h"
#include "ops/describe_value.h"
#include "ops/device_report.h"
#include "ops/json_value.h"
#include "ops/omegaconf.h"
#include "ops/path_editor.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kMetadataPath = "<metadata>";
constexpr std::size_t kBriefValue = 60;
constexpr std::string_view kOnlyPlainValues = "Only plain values can be set. To remove tensors, use --drop.";

std::string metadata_path(std::string_view key) {
  std::string path = text("{}/", kMetadataPath);
  append_segment(path, Segment::name(key));
  return path;
}

std::string set_option(std::string_view path, std::string_view json) {
  return text("--set{}{}", path.starts_with('-') ? '=' : ' ', shell_quoted(text("{}={}", path, json)));
}

[[noreturn]] void fail_not_json(std::string_view path, std::string_view typed) {
  const std::string cause =
      text("{} is not JSON, so it cannot be the value of {}.", shell_quoted(typed), escaped(path));
  const std::string lower = lowercase(typed);
  for (const auto& [word, json] : {std::pair("true", "true"),
                                   {"false", "false"},
                                   {"none", "null"},
                                   {"null", "null"},
                                   {"nan", "NaN"},
                                   {"inf", "Infinity"},
                                   {"-inf", "-Infinity"}}) {
    if (lower == word)
      fail(ErrorKind::argument, cause, text("JSON spells it {}: {}", json, set_option(path, json)));
  }
  if (!is_utf8(typed) || typed.find_first_of("[{(\"'") == 0 ||
      typed.find_first_not_of("+-.0123456789e_") == std::string_view::npos) {
    fail(
        ErrorKind::argument, cause,
        R"(Write a value such as 0.5, "text", true, null, [1, 2] or {"a": 1}, and put the whole rule in single quotes in a shell.)");
  }
  fail(
      ErrorKind::argument, cause,
      text("Text needs double quotes that the shell leaves alone: {}", set_option(path, json_string(typed))));
}

/// Describes a value as describe_value() does, but shows a device and the first items of a sequence.
std::string brief_value(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  if (const std::optional<Device> device = as_device(graph, node)) return escaped(device->str());
  const bool is_tuple = graph.is(node, Kind::tuple);
  if (!is_tuple && !graph.is(node, Kind::list)) return describe_value(document, node);
  std::string items;
  for (const NodeId item : graph.items(node)) {
    if (!items.empty()) items += ", ";
    const bool is_full = items.size() > kBriefValue;
    items += is_full ? "..." : describe_value(document, item);
    if (is_full) break;
  }
  return is_tuple ? text("({})", items) : text("[{}]", items);
}

std::vector<bool> reachable_flags(const Document& document) {
  std::vector<bool> flags(document.graph.size());
  for (const NodeId node : reachable_nodes(document)) flags[node] = true;
  return flags;
}

bool leads_to_tensor(const Graph& graph, NodeId top) {
  std::set<NodeId> seen;
  for (std::vector<NodeId> pending{top}; !pending.empty();) {
    const NodeId node = pending.back();
    pending.pop_back();
    if (graph.is(node, Kind::tensor) || graph.is(node, Kind::storage)) return true;
    if (graph.kind(node) > Kind::global && seen.insert(node).second) graph.references(node, pending);
  }
  return false;
}

/// Applies one rule.
class Setter {
 public:
  Setter(Document& document, const std::pair<std::string, std::string>& rule, Transaction& transaction,
         EditReport& report, std::vector<SetValue>& done)
      : document_(document),
        graph_(document.graph),
        selector_(rule.first),
        json_(rule.second),
        transaction_(transaction),
        report_(report),
        done_(done) {}

  void run() {
    const NodeId value = parse(kNoNode);
    if (selector_.size() == 0 || !is_utf8(selector_.plain(selector_.size() - 1))) {
      fail(ErrorKind::argument,
           text("'{}' does not name a value that can be set.", escaped(selector_.text())),
           "End the path with a key in UTF-8, as in hyper_parameters/lr.");
    }
    if (selector_.text().starts_with(kMetadataPath)) return set_metadata(value);

    const Outline outline(document_);
    PathEditor editor(document_, outline, transaction_);
    const std::size_t before = done_.size();
    editor.run(selector_, selector_.size(), [&](EntryId id) { change(editor, outline[id]); });
    if (done_.size() == before && !selector_.has_wildcards())
      editor.run(selector_, selector_.size() - 1, [&](EntryId id) { add(editor, outline[id].node, value); });
    // The header of a safetensors file calls it this.
    if (done_.size() == before && selector_.plain(0) == "__metadata__") fail_metadata_path();
    if (done_.size() == before) fail_no_match(outline, selector_);
    warn_of_sharing(editor.sharings());
  }

 private:
  NodeId parse(NodeId old) {
    const std::optional<NodeId> value = add_json_value(graph_, json_, old);
    if (!value) fail_not_json(selector_.text(), json_);
    if (!graph_.is(*value, Kind::string) || !as_device(graph_, old)) return *value;
    if (!devices_) devices_ = devices_in(document_);
    return add_device(graph_, parse_device(graph_.bytes(*value), *devices_));
  }

  [[noreturn]] void refuse(const std::string& path, std::string_view why, std::string_view remedy) const {
    fail(ErrorKind::unsupported, text("{} of {} cannot be set, because {}.", path, document_.name, why),
         remedy);
  }

  void refuse_program(const PathEditor& editor) const {
    if (const Document* program = editor.program()) {
      refuse(escaped(selector_.text()), text("it is part of {}", program_noun(*program)),
             "Only a program's devices can be edited, as with --map. Change the original model, and make the "
             "program again.");
    }
  }

  void change(PathEditor& editor, const Entry& entry) {
    const std::string path = editor.path();
    refuse_program(editor);
    if (leads_to_tensor(graph_, entry.node)) {
      const bool is_tensor = graph_.is(entry.node, Kind::tensor) || graph_.is(entry.node, Kind::storage);
      refuse(path, is_tensor ? "it is a tensor" : "it holds tensors", kOnlyPlainValues);
    }
    if (entry.slot == Entry::Slot::key || entry.slot == Entry::Slot::member)
      refuse(path, "it is a key or a member of a set", "Set the whole dict or set.");
    if (entry.slot == Entry::Slot::field)
      refuse(path, "it is part of how an object is rebuilt", "Set a value within it, or the whole object.");
    const NodeId wrapped = omegaconf_attribute(graph_, entry.node, "_val");
    if (wrapped == kNoNode && is_config_entry(entry.node)) {
      refuse(path, "it is a list or a dict within an OmegaConf config",
             text("Set the values under {}/_content one by one.", path));
    }
    const NodeId old = wrapped == kNoNode ? entry.node : wrapped;
    const NodeId value = parse(old);
    if (wrapped != kNoNode && has_contents(graph_, value))
      refuse(path, "it is a single value of an OmegaConf config",
             "Give a number, text, true, false or null.");
    warn_of_new_type(path, old, value);
    record(path, brief_value(document_, old), value,
           wrapped == kNoNode ? editor.replace(value) : rewrap(editor.writable(), value));
  }

  [[nodiscard]] bool is_config_entry(NodeId node) const {
    const NodeId parent = omegaconf_attribute(graph_, node, "_parent");
    return parent != kNoNode && parent != Graph::kNone;
  }

  /// Puts `value` into a node of an OmegaConf config, which would break if the node itself were replaced.
  NodeId rewrap(NodeId node, NodeId value) {
    const NodeId home = homes_in(node).back();
    std::vector<NodeId> pairs(graph_.items(home).begin(), graph_.items(home).end());
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      if (graph_.is_string(pairs[i], "_val")) pairs[i + 1] = value;
    }
    transaction_.assign_items(graph_, home, pairs);
    return node;
  }

  /// A config would not see a new attribute as an entry, and its `_content` may hold only its own nodes.
  void refuse_new_config_key(const PathEditor& editor, NodeId owner, std::string_view name) const {
    const NodeId content = omegaconf_attribute(graph_, owner, "_content");
    if (graph_.is(content, Kind::dict) && graph_.find(content, name) != kNoNode) {
      std::string meant = selector_.size() == 1 ? "_content/" : editor.path() + "/_content/";
      append_segment(meant, Segment::name(name));
      refuse(escaped(selector_.text()), "an OmegaConf config keeps its entries under _content",
             "Try " + set_option(meant, json_));
    }
    const auto is_entry = [&](NodeId item) { return is_config_entry(item); };
    if (content != kNoNode ||
        (graph_.is(owner, Kind::dict) && std::ranges::any_of(graph_.items(owner), is_entry))) {
      refuse(escaped(selector_.text()), "it would be a new key of an OmegaConf config",
             "`ferry show` lists the keys that it has. To add one, use OmegaConf itself.");
    }
  }

  void warn_of_new_type(const std::string& path, NodeId old, NodeId value) {
    const std::string was = kind_of(graph_, old);
    const std::string is = kind_of(graph_, value);
    if (old == Graph::kNone || value == Graph::kNone || was == is || std::exchange(has_warned_of_type_, true))
      return;
    report_.warnings.push_back(text("The type of {} changes from {} to {}. {}", path, was, is,
                                    was == "str" ? text("If it should stay text, write {}",
                                                        set_option(selector_.text(), json_string(json_)))
                                                 : "Check the code that reads it."));
  }

  /// Returns the dicts that a new key of `owner` goes into. A dict with attribute access has two.
  [[nodiscard]] std::vector<NodeId> homes_in(NodeId owner) const {
    if (graph_.is(owner, Kind::dict)) return {owner};
    if (!graph_.is(owner, Kind::object)) return {};
    const Object& object = graph_.object(owner);
    std::vector<NodeId> homes = attribute_dicts(graph_, object.state);
    homes.resize(std::min<std::size_t>(homes.size(), 1));
    if (object.pairs == kNoNode) return homes;
    const auto is_mirrored = [&](NodeId key) {
      return graph_.is(key, Kind::string) && graph_.find(homes.front(), graph_.bytes(key)) != kNoNode;
    };
    const std::span<const NodeId> pairs = graph_.items(object.pairs);
    if (homes.empty() || pairs.empty() || !is_mirrored(pairs.front()) || homes.front() == object.pairs)
      homes.clear();
    homes.insert(homes.begin(), object.pairs);
    return homes;
  }

  [[nodiscard]] bool ends_in_quotes() const { return selector_.text().ends_with('"'); }

  /// A mistyped path would add a key, so this looks at the `pairs` that it is about to join.
  void review_new_key(const std::string& path, std::string_view name, std::span<const NodeId> pairs) {
    std::vector<std::string_view> names;
    bool has_only_tensors = !pairs.empty();
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      const bool is_tensor = graph_.is(pairs[i + 1], Kind::tensor);
      has_only_tensors = has_only_tensors && is_tensor;
      if (!graph_.is(pairs[i], Kind::string)) continue;
      const std::string_view key = names.emplace_back(graph_.bytes(pairs[i]));
      if (is_tensor && key.starts_with(name) && key.substr(name.size()).starts_with('.'))
        refuse(path, "it is the start of the keys of tensors", kOnlyPlainValues);
      if (!is_tensor && has_contents(graph_, pairs[i + 1]) && name.starts_with(key) &&
          name.substr(key.size()).starts_with('.') && !ends_in_quotes()) {
        std::string meant = selector_.text();
        std::ranges::replace(meant.end() - std::ssize(name.substr(key.size())), meant.end(), '.', '/');
        refuse(path, "there is no such key",
               text("Keys are joined with /, and a new key with such a dot needs \"quotes\". Try {}",
                    set_option(meant, json_)));
      }
    }
    if (has_only_tensors) {
      report_.warnings.push_back(
          text("{} is a new key among tensors, which a strict load_state_dict refuses. For safetensors "
               "metadata, write {}",
               path, set_option(metadata_path(name), json_)));
    } else if (const auto similar = name.size() > 2 ? closest(name, names) : std::nullopt) {
      report_.warnings.push_back(
          text("{} is a new key. Did you mean {}, which is beside it?", path, escaped(*similar)));
    }
  }

  void add(PathEditor& editor, NodeId old_owner, NodeId value) {
    const std::optional<std::string_view> name = selector_.dotted_prefix();
    const bool is_empty_mapping =
        graph_.is_call(old_owner, "collections", "OrderedDict") && graph_.mapping(old_owner) == kNoNode;
    if (!name || (!is_empty_mapping && homes_in(old_owner).empty())) return;
    refuse_program(editor);
    refuse_new_config_key(editor, old_owner, *name);
    const NodeId owner = editor.writable();
    if (is_empty_mapping) transaction_.assign(graph_.object(owner).pairs, graph_.add_container(Kind::dict));
    std::string path = selector_.size() == 1 ? "" : editor.path() + '/';
    append_segment(path, Segment::name(*name));

    const std::vector<NodeId> homes = homes_in(owner);
    const std::span<const NodeId> old = graph_.items(homes.front());
    bool has_integer_keys = false;
    for (std::size_t i = 0; i < old.size(); i += 2)
      has_integer_keys = has_integer_keys || graph_.is(old[i], Kind::integer);
    // Among integer keys, a number without quotes is one more of them.
    const bool is_number = has_integer_keys && is_integer_text(*name) && !ends_in_quotes();
    if (!is_number) review_new_key(path, *name, old);
    const NodeId key =
        is_number ? add_json_value(graph_, *name, kNoNode).value_or(Graph::kNone) : graph_.add_string(*name);
    for (const NodeId home : homes) {
      std::vector<NodeId> pairs(graph_.items(home).begin(), graph_.items(home).end());
      pairs.insert(pairs.end(), {key, value});
      transaction_.assign_items(graph_, home, pairs);
    }
    record(path, "", value, owner);
  }

  void record(const std::string& path, std::string before, NodeId value, NodeId owner) {
    report_.values.push_back({path, std::move(before), brief_value(document_, value)});
    done_.push_back({path, value <= Graph::kEmptyTuple ? owner : value});
  }

  void warn_of_sharing(const std::vector<PathEditor::Sharing>& sharings) {
    if (sharings.empty()) return;
    const std::vector<bool> remains = reachable_flags(document_);
    for (const bool was_copied : {true, false}) {
      const auto found = std::ranges::find_if(sharings, [&](const PathEditor::Sharing& sharing) {
        return sharing.was_copied == was_copied && remains[sharing.node];
      });
      if (found == sharings.end()) continue;
      report_.warnings.push_back(
          was_copied ? text("{} was the same object as {}. It is now a copy, so that setting {} changes no "
                            "other path.",
                            found->path, found->other_path, escaped(selector_.text()))
                     : text("{} is the same object as {}, and cannot be copied, so setting {} changes both.",
                            found->path, found->other_path, escaped(selector_.text())));
    }
  }

  [[noreturn]] void fail_metadata_path() const {
    fail(ErrorKind::argument, text("'{}' does not name an entry of the metadata.", escaped(selector_.text())),
         "Write <metadata>/KEY, with \"quotes\" around a key that holds / or *.");
  }

  /// The metadata holds only text, so any JSON but a string is stored as it was typed, and null removes a
  /// key.
  void set_metadata(NodeId value) {
    const std::optional<std::string_view> name = selector_.dotted_prefix();
    if (selector_.size() != 2 || !name || !selector_.names(0, Segment::special("metadata"))) {
      fail_metadata_path();
    }
    const bool removes = value == Graph::kNone;
    const bool is_exact = !selector_.has_wildcards();
    if (is_exact && (*name == kTiesKey || (*name == "format" && removes))) {
      refuse(escaped(selector_.text()), "tensorferry writes it itself",
             *name == kTiesKey ? "To write tied tensors out, use --untie."
                               : "Leave it, since transformers needs it.");
    }
    const std::string content = graph_.is(value, Kind::string) ? std::string(graph_.bytes(value)) : json_;
    const auto brief = [](std::string_view raw) {
      return text("\"{}\"", shortened(escaped(raw), kBriefValue));
    };
    const std::size_t before = report_.values.size();
    decltype(document_.metadata) metadata;
    std::vector<std::string> paths;
    for (const auto& [key, old] : document_.metadata) {
      paths.push_back(metadata_path(key));
      const bool is_named = selector_.names(1, Segment::name(key)) && (is_exact || key != "format");
      if (is_named) report_.values.push_back({paths.back(), brief(old), removes ? "" : brief(content)});
      if (!is_named || !removes) metadata.emplace_back(key, is_named ? content : old);
    }
    if (report_.values.size() == before) {
      if (removes || !is_exact) fail_no_match(text("the metadata of {}", document_.name), selector_, paths);
      metadata.emplace_back(*name, content);
      report_.values.push_back({metadata_path(*name), "", brief(content)});
    }
    transaction_.assign(document_.metadata, std::move(metadata));
  }

  Document& document_;
  Graph& graph_;
  Selector selector_;
  const std::string& json_;
  Transaction& transaction_;
  EditReport& report_;
  std::vector<SetValue>& done_;
  std::optional<std::vector<Device>> devices_;
  bool has_warned_of_type_ = false;
};

}  // namespace

std::vector<SetValue> set_values(Document& document, const Edits& edits, Transaction& transaction,
                                 EditReport& report) {
  std::vector<SetValue> done;
  for (const auto& rule : edits.set) Setter(document, rule, transaction, report, done).run();
  // A later rule may have replaced or copied what an earlier one set, which is no loss.
  const std::vector<bool> remains = done.empty() ? std::vector<bool>() : reachable_flags(document);
  std::erase_if(done, [&](const SetValue& value) { return !remains[value.witness]; });
  return done;
}

std::optional<Edits> with_metadata_drops_as_rules(const Edits& edits) {
  const auto names_metadata = [](const std::string& selector) { return selector.starts_with(kMetadataPath); };
  if (std::ranges::none_of(edits.drop, names_metadata)) return std::nullopt;
  Edits changed = edits;
  for (const std::string& selector : edits.drop) {
    if (names_metadata(selector))
      changed.set.emplace_back(selector == kMetadataPath ? selector + "/*" : selector, "null");
  }
  std::rotate(changed.set.begin(), changed.set.begin() + std::ssize(edits.set), changed.set.end());
  std::erase_if(changed.drop, names_metadata);
  return changed;
}

void warn_of_lost_values(const Document& document, const std::vector<SetValue>& values, EditReport& report) {
  if (values.empty()) return;
  const std::vector<bool> remains = reachable_flags(document);
  std::vector<std::string> lost;
  for (const SetValue& value : values) {
    if (!remains[value.witness]) lost.push_back(value.path);
  }
  if (lost.empty()) return;
  report.warnings.push_back(text("The other edits leave out {}, so setting {} has no effect.", listed(lost),
                                 lost.size() == 1 ? "it" : "them"));
}

}  // namespace ferry::detail
