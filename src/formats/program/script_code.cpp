#include "formats/program/script_code.h"

#include <algorithm>
#include <set>

#include "base/devices.h"
#include "base/fail.h"
#include "base/limits.h"
#include "formats/program/device_operators.h"
#include "formats/program/script_tokens.h"

namespace ferry::detail {
namespace {

/// The statements of a method that always run are indented this far.
constexpr std::size_t kMethodIndent = 4;

/// Returns the type of accelerator in text that an index completes, such as "cuda:" or "cuda:{}".
std::optional<Device> type_awaiting_index(std::string_view start) {
  if (start.ends_with("{}")) start.remove_suffix(2);
  const std::optional<Device> type =
      start.ends_with(':') ? known_device(start.substr(0, start.size() - 1)) : std::nullopt;
  return type && type->is_accelerator() && !type->index() ? type : std::nullopt;
}

/// Matches short runs of tokens. PyTorch prints every conversion to a device as a call of `torch.device`.
class ScriptScanner {
 public:
  ScriptScanner(std::string_view code, std::string_view file) : tokens_(code, file), file_(file) {}

  ScriptCode run() {
    while (tokens_.next()) match();
    return std::move(found_);
  }

 private:
  struct Call {
    ScriptToken callee;
    bool starts_with_literal = false;  ///< If true, its first argument is a string that names a device.
    std::size_t findings = 0;          ///< The code had this many findings before it.
  };

  void match() {
    const ScriptToken& token = tokens_.back(0);
    if (token.type == ScriptToken::Type::string) return match_string();
    if (token.type == ScriptToken::Type::name) return match_name();
    if (token.is("(")) {
      if (calls_.size() >= kMaxCodeNesting) fail_limit(file_, "its code is nested too deeply");
      calls_.push_back({.callee = tokens_.back(1), .findings = findings_});
    } else if (token.is(")") && !calls_.empty()) {
      match_call(calls_.back());
      calls_.pop_back();
    }
  }

  void match_name() {
    const std::string_view name = tokens_.back(0).text;
    if (tokens_.position() == 1 && tokens_.indent() == 0) class_ = nullptr;
    if (tokens_.position() == 2 && tokens_.head().is("class")) class_ = &found_.classes[std::string(name)];
    // A branch may well test the device before it calls such an operator.
    const bool always_runs = tokens_.indent() <= kMethodIndent - (class_ == nullptr ? 2 : 0);
    if (const std::optional<OperatorDevice> bound = operator_device(name); bound && always_runs) {
      if (bound_.insert(bound->what).second)
        found_.bindings.push_back({tokens_.line(), bound->type, bound->what});
    }
  }

  void match_string() {
    const ScriptToken& token = tokens_.back(0);
    const ScriptToken& head = tokens_.head();
    if (class_ != nullptr && head.is("__parameters__")) return void(class_->parameters.emplace(token.text));
    if (class_ != nullptr && head.is("__buffers__")) return void(class_->buffers.emplace(token.text));
    if (head.is("__annotations__")) return;
    const std::optional<Device> type = type_awaiting_index(token.text);
    if (!type && !known_device(token.text)) return;
    count_finding();
    found_.literals.push_back(
        {tokens_.line(),
         token.offset,
         {.range = {token.offset, token.text.size()}, .saved = type.value_or(Device::from_tag(token.text))},
         !type});
    if (tokens_.back(1).is("(")) calls_.back().starts_with_literal = true;
  }

  void match_call(const Call& call) {
    const ScriptToken& callee = call.callee;
    const std::size_t end = tokens_.back(0).offset;
    const bool has_one_literal = call.starts_with_literal && findings_ == call.findings + 1;
    if (callee.is("torch.cuda")) {
      add_site({{.range = {callee.offset, callee.text.size()}, .before = "torch.to"},
                {.range = {end, 1},
                 .before = ", torch.device(\"",
                 .after = "\"))",
                 .saved = Device::from_tag("cuda")}});
    } else if (callee.is("torch.device")) {
      match_device_call(callee, has_one_literal && found_.literals.back().is_whole);
    } else if ((callee.is("torch.format") || callee.is("torch.add")) && has_one_literal &&
               !found_.literals.back().is_whole) {
      widen(found_.literals.back().patch, callee.offset, end + 1);
      found_.literals.back().is_whole = true;
    }
  }

  void match_device_call(const ScriptToken& callee, bool starts_with_device) {
    const ScriptToken& last = tokens_.back(1);
    const bool is_only_argument = tokens_.back(3).offset == callee.offset && tokens_.back(2).is("(");
    Patch patch;
    if (is_only_argument && last.type == ScriptToken::Type::string && is_plain_tag(last.text)) {
      patch = {.range = {last.offset, last.text.size()}, .saved = Device::from_tag(last.text)};
    } else if (starts_with_device && !found_.literals.back().patch.only_if_moved) {
      patch = found_.literals.back().patch;
      widen(patch, patch.range.offset - 1, tokens_.back(0).offset);
    } else {
      found_.computes_devices = true;
      return;
    }
    if (starts_with_device) found_.literals.pop_back();
    add_site({std::move(patch)});
  }

  /// Makes a patch replace the whole expression that computes an index. Until then the device has none.
  static void widen(Patch& patch, std::size_t start, std::size_t end) {
    patch.range = {start, end - start};
    patch.before = patch.after = "\"";
    patch.only_if_moved = true;
  }

  void add_site(std::vector<Patch> patches) {
    count_finding();
    found_.sites.push_back({tokens_.line(), std::move(patches)});
  }

  void count_finding() {
    if (++findings_ > 2 * kMaxCodeDevices)
      fail_limit(file_, text("its code names more than {}", counted(kMaxCodeDevices, "device")));
  }

  ScriptTokens tokens_;
  std::string_view file_;
  ScriptCode found_;
  std::size_t findings_ = 0;
  std::vector<Call> calls_;  ///< This has one for each open parenthesis.
  std::set<std::string> bound_;
  ScriptClass* class_ = nullptr;
};

}  // namespace

ScriptCode scan_script(std::string_view code, std::string_view file) {
  return ScriptScanner(code, file).run();
}

std::string script_module_name(std::string_view record) {
  std::string name(record.substr(record.find('/') + 1));
  name.resize(std::min(name.rfind('.'), name.size()));
  std::ranges::replace(name, '/', '.');
  return name;
}

std::string demangled(std::string_view name) {
  constexpr std::string_view kMangle = ".___torch_mangle_";
  std::string plain;
  for (std::size_t at = name.find(kMangle); at != std::string_view::npos; at = name.find(kMangle)) {
    plain += name.substr(0, at);
    name.remove_prefix(std::min(name.find_first_not_of("0123456789", at + kMangle.size()), name.size()));
  }
  return plain += name;
}

bool is_plain_tag(std::string_view tag) {
  const Device device = Device::from_tag(tag);
  const std::string_view type = device.type();
  return !type.empty() && type.size() <= 64 && (type == tag || device.index()) &&
         std::ranges::all_of(
             type, [](char c) { return is_name_character(c) && static_cast<unsigned char>(c) < 0x80; });
}

}  // namespace ferry::detail
