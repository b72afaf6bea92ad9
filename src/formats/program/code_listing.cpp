#include "formats/program/code_listing.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "base/limits.h"
#include "formats/program/export_json.h"
#include "formats/program/program_output.h"
#include "formats/program/program_reader.h"
#include "formats/program/script_code.h"
#include "formats/program/script_tokens.h"
#include "kernels/sha256.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kHiddenDevice = "DEVICE";
constexpr std::string_view kScriptNamespace = "__torch__.";
/// This surrounds each device in the text of TorchScript, which has no control characters of its own.
constexpr char kDeviceMark = '\1';

class LineBudget {
 public:
  explicit LineBudget(const Document& document) : document_(document) {}

  CodeLine spend(CodeLine line) {
    bytes_ += sizeof line + line.place.size() + line.text.size();
    if (bytes_ > 4 * kMaxCodeBytes) fail_limit(document_.name, "its code has too many lines to compare");
    return line;
  }

 private:
  const Document& document_;
  std::uint64_t bytes_ = 0;
};

/// Names the variants of a class in the order in which the module and then the code first refer to them.
class ScriptListing {
 public:
  ScriptListing(const Document& document, LineBudget& budget) : document_(document), budget_(budget) {}

  void add(const ProgramRecord& record) {
    const std::string code = patched_bytes(document_, record, [&](const Patch& patch) {
      return Device::from_tag(kDeviceMark + current_device(document_, patch).str() + kDeviceMark);
    });
    const std::string module = script_module_name(record.name);
    std::vector<CodeLine>* lines = nullptr;
    for (std::size_t start = 0, number = 1; start < code.size(); ++number) {
      const std::size_t end = std::min(code.find('\n', start), code.size());
      const std::string_view line = std::string_view(code).substr(start, end - start);
      start = end + 1;
      if (line.empty()) continue;
      if (const bool defines = line.starts_with("class ") || line.starts_with("def ");
          defines || lines == nullptr) {
        const std::string_view rest = defines ? line.substr(line.find(' ') + 1) : "";
        const auto [definition, is_new] =
            definitions_.try_emplace(text("{}.{}", module, rest.substr(0, rest.find_first_of("(:"))));
        if (is_new) in_file_order_.push_back(definition->first);
        lines = &definition->second;
      }
      lines->push_back(budget_.spend(without_devices(script_place(record.name, number), line)));
    }
  }

  void finish(const Program& program, std::vector<CodeUnit>& units) {
    const Graph& graph = document_.graph;
    for (NodeId node = program.first_node; node < program.end_node && !definitions_.empty(); ++node) {
      if (graph.is(node, Kind::global))
        name_of(text("{}.{}", graph.global_module(node), graph.global_name(node)));
    }
    for (std::size_t done = 0, unreached = 0; done < definitions_.size(); ++done) {
      while (done == reached_.size()) name_of(in_file_order_[unreached++]);
      CodeUnit unit{name_of(reached_[done]), std::move(definitions_.at(reached_[done]))};
      sort_constants(unit.lines);
      for (CodeLine& line : unit.lines) line.text = with_stable_names(line.text);
      units.push_back(std::move(unit));
    }
  }

 private:
  /// PyTorch declares a class's constants in the order of a Python set, which differs in every process.
  static void sort_constants(std::vector<CodeLine>& lines) {
    const auto is_constant = [](const CodeLine& line) {
      return line.text.starts_with("  ") && line.text.find(" : Final[") == line.text.find(' ', 2) &&
             line.text.find(' ', 2) != std::string::npos;
    };
    const auto first = std::ranges::find_if(lines, is_constant);
    std::ranges::sort(first, std::find_if_not(first, lines.end(), is_constant), {}, &CodeLine::text);
  }

  static CodeLine without_devices(std::string place, std::string_view marked) {
    CodeLine line{std::move(place), {}};
    for (std::size_t open = marked.find(kDeviceMark); open != std::string_view::npos;
         open = marked.find(kDeviceMark)) {
      const std::size_t close = marked.find(kDeviceMark, open + 1);
      if (close == std::string_view::npos) break;
      line.text.append(marked.substr(0, open)).append(kHiddenDevice);
      line.devices.push_back(Device::from_tag(marked.substr(open + 1, close - open - 1)));
      marked.remove_prefix(close + 1);
    }
    line.text += marked;
    return line;
  }

  std::string name_of(const std::string& qualified) {
    if (!definitions_.contains(qualified)) return qualified;
    const auto [known, is_new] = names_.try_emplace(qualified, demangled(qualified));
    if (is_new) {
      reached_.push_back(qualified);
      if (const std::size_t variant = ++variants_[known->second]; variant > 1)
        known->second += text("#{}", variant);
    }
    return known->second;
  }

  std::string with_stable_names(std::string_view line) {
    std::string out;
    for (std::size_t at = line.find(kScriptNamespace); at != std::string_view::npos;
         at = line.find(kScriptNamespace)) {
      std::size_t end = at;
      while (end < line.size() && is_name_character(line[end])) ++end;
      const std::string name(line.substr(at, end - at));
      // A name may go on to a static method or to a member of an enum.
      const std::size_t length = definitions_.contains(name) ? name.size() : name.rfind('.');
      out.append(line.substr(0, at)).append(name_of(name.substr(0, length))).append(name, length);
      line.remove_prefix(end);
    }
    return out += line;
  }

  const Document& document_;
  LineBudget& budget_;
  std::map<std::string, std::vector<CodeLine>> definitions_;
  std::vector<std::string> in_file_order_;
  std::vector<std::string> reached_;
  std::map<std::string, std::string> names_;
  std::map<std::string, std::size_t> variants_;
};

/// Gives each list and table of an exported graph a unit, and each of their items a line.
class GraphListing {
 public:
  GraphListing(const Document& document, const ProgramRecord& record, LineBudget& budget,
               std::vector<CodeUnit>& units)
      : json_(patched_bytes(document, record,
                            [&](const Patch& patch) { return current_device(document, patch); }),
              document.name, record.name),
        graph_(json_.graph()),
        budget_(budget),
        units_(units),
        model_(record.name.starts_with("models/") ? script_module_name(record.name) : "model") {}

  void add_members(NodeId dict,
                   const std::string& prefix) {  // NOLINT(misc-no-recursion): the nesting is limited.
    const std::span<const NodeId> pairs = graph_.items(dict);
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      const std::string_view key = graph_.bytes(pairs[i]).substr(0, 128);
      if (key == "torch_version" || key == "schema_version" || key == "metadata") continue;
      const bool is_level =
          (key == "graph_module" || key == "graph" || key == "signature") && prefix.size() < 32;
      if (is_level && graph_.is(pairs[i + 1], Kind::dict))
        add_members(pairs[i + 1], text("{}{}/", prefix, key));
      else
        add_unit(prefix, key, pairs[i + 1]);
    }
  }

  [[nodiscard]] NodeId root() const { return json_.root(); }

 private:
  void add_unit(std::string_view prefix, std::string_view key, NodeId value) {
    CodeUnit unit{text("{}/{}{}", model_, prefix, key), {}};
    const bool is_dict = graph_.is(value, Kind::dict);
    const std::span<const NodeId> items =
        is_dict || graph_.is(value, Kind::list) ? graph_.items(value) : std::span(&value, 1);
    for (std::size_t i = 0; i < items.size(); ++i) {
      const std::string_view name = json_.operator_name(items[i]);
      CodeLine line{text("{}/{}", model_, name.empty() ? key : name), {}};
      if (is_dict) line.text.append(graph_.bytes(items[i++])).append(": ");
      write(items[i], line);
      unit.lines.push_back(budget_.spend(std::move(line)));
    }
    if (!unit.lines.empty()) units_.push_back(std::move(unit));
  }

  void write(NodeId node, CodeLine& line) const {  // NOLINT(misc-no-recursion): the nesting is limited.
    if (const Patch* device = json_.device(node)) {
      line.text += kHiddenDevice;
      return line.devices.push_back(device->saved);
    }
    switch (graph_.kind(node)) {
      case Kind::boolean: line.text += node == Graph::kTrue ? "true" : "false"; return;
      case Kind::integer: line.text += std::to_string(graph_.integer(node)); return;
      case Kind::real: line.text += text("{}f", graph_.real(node)); return;
      case Kind::string: line.text += text("\"{}\"", graph_.bytes(node)); return;
      case Kind::list:
      case Kind::dict: break;
      default: line.text += "null"; return;
    }
    const bool is_dict = graph_.is(node, Kind::dict);
    const std::span<const NodeId> items = graph_.items(node);
    std::string_view separator;
    line.text += is_dict ? '{' : '[';
    for (std::size_t i = 0; i < items.size(); i += is_dict ? 2 : 1) {
      if (is_dict && items[i + 1] == Graph::kNone) continue;
      line.text += std::exchange(separator, ", ");
      if (is_dict) line.text.append(graph_.bytes(items[i])).append(": ");
      write(items[i + (is_dict ? 1 : 0)], line);
    }
    line.text += is_dict ? '}' : ']';
  }

  ExportJson json_;
  const Graph& graph_;
  LineBudget& budget_;
  std::vector<CodeUnit>& units_;
  std::string model_;
};

CodeUnit opaque_unit(const Document& document, const ProgramRecord& record) {
  read_record(document, record, nullptr);
  Blob blob = record.blob;
  locate({&blob, 1});
  Sha256 hash;
  std::vector<std::byte> buffer(std::min<std::uint64_t>(blob.size(), 1U << 20U));
  for (std::uint64_t done = 0; done < blob.size(); done += buffer.size()) {
    buffer.resize(std::min<std::uint64_t>(buffer.size(), blob.size() - done));
    read_range(blob, done, buffer);
    hash.update(buffer);
  }
  std::string summary = text("{} with the SHA-256 ", counted(blob.size(), "byte"));
  for (const std::uint8_t byte : hash.digest()) summary += text("{:02x}", byte);
  return {"record " + record.name, {{record.name, std::move(summary)}}};
}

}  // namespace

std::vector<CodeUnit> list_code(const Document& document, const Program& program) {
  std::vector<CodeUnit> units;
  LineBudget budget(document);
  ScriptListing script(document, budget);
  for (const ProgramRecord& record : program.records) {
    if (record.content == ProgramRecord::Content::code) script.add(record);
    if (record.content == ProgramRecord::Content::other) units.push_back(opaque_unit(document, record));
    if (record.content != ProgramRecord::Content::graph) continue;
    GraphListing graph(document, record, budget, units);
    graph.add_members(graph.root(), "");
  }
  script.finish(program, units);
  return units;
}

}  // namespace ferry::detail
