#include "formats/program/script_code.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/devices.h"
#include "base/fail.h"
#include "base/limits.h"
#include "formats/program/device_operators.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kLongestScriptName = 4096;
constexpr std::string_view kMakeDevice = "torch.device";
/// The statements of a method that always run are indented this far.
constexpr std::size_t kMethodIndent = 4;

struct Token {
  enum class Type : std::uint8_t { other, name, string };

  Type type = Type::other;
  std::string_view text{};  ///< A string's text is what lies between its quotes.
  std::size_t offset = 0;

  [[nodiscard]] bool is(std::string_view word) const { return type != Type::string && text == word; }
};

/// Matches short runs of tokens. PyTorch prints one statement or parameter on each line, and every
/// conversion to a device as a call of `torch.device`.
class ScriptScanner {
 public:
  ScriptScanner(std::string_view code, std::string_view file) : code_(code), file_(file) {}

  ScriptCode run() {
    while (next()) match();
    end_function();
    std::ranges::stable_sort(found_.sites, {}, &ScriptCode::Site::line);
    return std::move(found_);
  }

 private:
  /// A string that names a device, and the variable that it is assigned to, if any.
  struct Literal {
    Token token;
    std::size_t line;
    std::string_view variable;
  };

  /// Returns the token that lies `distance` before the current one on its line.
  [[nodiscard]] const Token& back(std::size_t distance) const { return window_.at(distance); }

  void skip_blanks() {
    for (; at_ < code_.size(); ++at_) {
      if (code_[at_] == '#')
        at_ = std::min(code_.find('\n', at_), code_.size()) - 1;
      else if (code_[at_] == '\n')
        start_line();
      else if (code_[at_] != ' ' && code_[at_] != '\t' && code_[at_] != '\r')
        return;
    }
  }

  void start_line() {
    ++line_;
    line_start_ = at_ + 1;
    position_ = 0;
    window_ = {};
  }

  bool next() {
    skip_blanks();
    if (at_ >= code_.size()) return false;
    const char first = code_[at_];
    std::size_t end = at_ + 1;
    Token token{.text = code_.substr(at_, 1), .offset = at_};
    if (first == '"' || first == '\'') {
      while (end < code_.size() && code_[end] != first && code_[end] != '\n')
        end += code_[end] == '\\' ? 2U : 1U;
      token = {Token::Type::string, code_.substr(at_ + 1, end - at_ - 1), at_ + 1};
      if (end < code_.size() && code_[end] == first) ++end;
    } else if (is_name_character(first)) {
      while (end < code_.size() && is_name_character(code_[end])) ++end;
      token = {Token::Type::name, code_.substr(at_, end - at_), at_};
      if (token.text.size() > kLongestScriptName) fail_limit(file_, "its code has an overlong name");
    }
    if (position_++ == 0) {
      head_ = token;
      indent_ = at_ - line_start_;
    }
    at_ = end;
    std::shift_right(window_.begin(), window_.end(), 1);
    window_.front() = token;
    if (++tokens_ % kMaxPickleSteps == 0)
      fail_limit(file_, text("its code has more than {}", counted(kMaxPickleSteps, "token")));
    return true;
  }

  void match() {
    const Token& token = back(0);
    if (token.type == Token::Type::string) return match_string();
    if (token.type == Token::Type::name) return match_name();
    if (token.is("(")) {
      if (calls_.size() >= kMaxCodeNesting) fail_limit(file_, "its code is nested too deeply");
      calls_.push_back(back(1));
    } else if (token.is(")") && !calls_.empty()) {
      match_call(calls_.back());
      calls_.pop_back();
    }
  }

  void match_name() {
    const std::string_view name = back(0).text;
    if (position_ == 1 && (name == "def" || name == "class")) {
      end_function();
      if (indent_ == 0) class_ = nullptr;
    } else if (position_ == 2 && head_.is("class")) {
      class_ = &found_.classes[std::string(name)];
    } else if (position_ == 4 && head_.is("def")) {
      self_ = name;
    } else if (position_ == 3 && back(1).is("=") && !attribute_in(name).empty()) {
      attributes_[head_.text] = attribute_in(name);
    }
    // A branch may well test the device before it calls such an operator.
    const bool always_runs = indent_ <= kMethodIndent - (class_ == nullptr ? 2 : 0);
    if (const std::optional<OperatorDevice> bound = operator_device(name); bound && always_runs) {
      if (bound_.insert(bound->what).second) found_.bindings.push_back({line_, bound->type, bound->what});
    }
  }

  void match_string() {
    const Token& token = back(0);
    if (class_ != nullptr && head_.is("__parameters__"))
      class_->parameters.emplace(token.text);
    else if (class_ != nullptr && head_.is("__buffers__"))
      class_->buffers.emplace(token.text);
    else if (!head_.is("__annotations__") && known_device(token.text)) {
      const bool assigned = back(1).is("=") && (position_ == 3 || back(2).is("str"));
      count_finding();
      literals_.push_back({token, line_, assigned ? head_.text : std::string_view()});
    }
  }

  void match_call(const Token& callee) {
    if (callee.is("torch.cuda")) {
      count_finding();
      found_.sites.push_back({line_,
                              {{.range = {callee.offset, callee.text.size()}, .before = "torch.to"},
                               {.range = {back(0).offset, 1},
                                .before = ", torch.device(\"",
                                .after = "\"))",
                                .saved = Device::from_tag("cuda")}}});
    }
    if (!callee.is(kMakeDevice)) return;
    const Token& argument = back(1);
    const bool is_only_argument = back(3).offset == callee.offset && back(3).is(kMakeDevice);
    if (is_only_argument && argument.type == Token::Type::string && is_plain_tag(argument.text)) {
      if (!literals_.empty() && literals_.back().token.offset == argument.offset) literals_.pop_back();
      return add_site(argument, line_);
    }
    found_.computes_devices = true;
    if (is_only_argument && argument.type == Token::Type::name) device_variables_.insert(argument.text);
  }

  /// Returns the attribute that a name such as "self.device" reads, or nothing.
  [[nodiscard]] std::string_view attribute_in(std::string_view name) const {
    const std::size_t dot = name.find('.');
    return dot != std::string_view::npos && name.substr(0, dot) == self_ ? name.substr(dot + 1)
                                                                         : std::string_view();
  }

  void add_site(const Token& literal, std::size_t line) {
    count_finding();
    found_.sites.push_back(
        {line, {{.range = {literal.offset, literal.text.size()}, .saved = Device::from_tag(literal.text)}}});
  }

  void count_finding() {
    if (++findings_ > kMaxCodeDevices)
      fail_limit(file_, text("its code names more than {}", counted(kMaxCodeDevices, "device")));
  }

  /// A string is a device if its function passes the variable that holds it to `torch.device`.
  void end_function() {
    for (const Literal& literal : literals_) {
      const Device device = Device::from_tag(literal.token.text);
      if (device_variables_.contains(literal.variable))
        add_site(literal.token, literal.line);
      else if (device.is_accelerator())
        found_.strings.push_back({literal.line, device});
    }
    for (const std::string_view variable : device_variables_) {
      const auto held = attributes_.find(variable);
      const std::string_view attribute = held != attributes_.end() ? held->second : attribute_in(variable);
      if (class_ != nullptr && !attribute.empty()) class_->device_attributes.emplace(attribute);
    }
    literals_.clear();
    device_variables_.clear();
    attributes_.clear();
  }

  std::string_view code_;
  std::string_view file_;
  ScriptCode found_;
  std::size_t at_ = 0;
  std::size_t line_ = 1;
  std::size_t line_start_ = 0;
  std::size_t indent_ = 0;
  std::size_t position_ = 0;  ///< The line has this many tokens so far.
  std::uint64_t tokens_ = 0;
  std::size_t findings_ = 0;
  Token head_;  ///< This is the line's first token.
  std::array<Token, 4> window_{};
  std::vector<Token> calls_;  ///< This has the token before each open parenthesis.
  std::set<std::string> bound_;
  ScriptClass* class_ = nullptr;

  // The rest describes the current function.
  std::string_view self_;
  std::vector<Literal> literals_;
  std::set<std::string_view> device_variables_;
  std::map<std::string_view, std::string_view> attributes_;  ///< Each variable holds this attribute.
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

bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '.' ||
         static_cast<unsigned char>(c) >= 0x80;
}

bool is_plain_tag(std::string_view tag) {
  const Device device = Device::from_tag(tag);
  const std::string_view type = device.type();
  return !type.empty() && type.size() <= 64 && (type == tag || device.index()) &&
         std::ranges::all_of(
             type, [](char c) { return is_name_character(c) && static_cast<unsigned char>(c) < 0x80; });
}

}  // namespace ferry::detail
