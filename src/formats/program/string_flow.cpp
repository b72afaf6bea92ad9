#include "formats/program/string_flow.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/fail.h"
#include "base/limits.h"
#include "formats/program/script_tokens.h"

namespace ferry::detail {
namespace {

/// A slot is anything that can hold a value, such as a variable.
using Slot = std::uint32_t;
constexpr Slot kNowhere = 0;
constexpr Slot kDeviceArgument = 1;

/// A scope is a class, a function, or one of the following.
using Scope = std::uint32_t;
constexpr Scope kFreeFunctions = 0;
constexpr Scope kFromAnyClass = 1;  ///< What leaves a member of any class passes through this scope.
constexpr Scope kIntoAnyClass = 2;

/// The slots of a function's parameters have their positions. These are the other roles of a name.
constexpr std::int64_t kValue = -1;
constexpr std::int64_t kResult = -2;

constexpr std::uint64_t kMaxFlowSteps = kMaxNodes / 4;

/// These calls return one of their arguments, or an item of it.
constexpr auto kPassingCalls =
    std::to_array<std::string_view>({"unchecked_cast", "annotate", "str", "torch.get", "torch.lower",
                                     "torch._unwrap_optional", "ops.prim.unchecked_unwrap_optional"});

/// Gives each class a scope, and knows the classes of its attributes.
class ScriptClasses {
 public:
  ScriptClasses(std::span<const ScriptSource> sources, std::string_view file) {
    for (const ScriptSource& source : sources) {
      Scope owner = 0;  // The classes are numbered from 1.
      std::map<std::string_view, Scope>& defined = modules_[source.module];
      for (ScriptTokens tokens(source.code, file); tokens.next();) {
        const bool is_header = tokens.head().is("class");
        if (tokens.head().is("def")) owner = 0;
        if (is_header && tokens.position() == 2) owner = defined[tokens.back(0).text] = ++last_scope_;
        // Any class can stand behind an interface.
        if (is_header && tokens.position() == 4 && tokens.back(0).text.ends_with("Interface"))
          defined.erase(tokens.back(2).text);
        if (owner != 0 && !is_header && tokens.position() == 3 && tokens.back(1).is(":"))
          attributes_[{owner, tokens.head().text}] = tokens.back(0).text;
        if (last_scope_ + attributes_.size() > kMaxFlowSteps) fail_limit(file, "its code declares too much");
      }
    }
  }

  [[nodiscard]] Scope last_scope() const { return last_scope_; }

  [[nodiscard]] std::optional<Scope> find(std::string_view module, std::string_view name) const {
    const auto defined = modules_.find(module);
    if (defined == modules_.end() || !defined->second.contains(name)) return std::nullopt;
    return defined->second.at(name);
  }

  [[nodiscard]] std::optional<Scope> find(std::string_view qualified) const {
    const std::size_t dot = qualified.rfind('.');
    return find(qualified.substr(0, dot), qualified.substr(dot + 1));
  }

  [[nodiscard]] std::optional<Scope> of_attribute(Scope owner, std::string_view name) const {
    const auto declared = attributes_.find({owner, name});
    return declared == attributes_.end() ? std::nullopt : find(declared->second);
  }

 private:
  Scope last_scope_ = kIntoAnyClass;
  std::map<std::string_view, std::map<std::string_view, Scope>> modules_;
  std::map<std::pair<Scope, std::string_view>, std::string_view> attributes_;
};

class StringFlow {
 public:
  StringFlow(std::span<const ScriptSource> sources, std::string_view file)
      : sources_(sources), file_(file), classes_(sources, file), last_scope_(classes_.last_scope()) {}

  DeviceStrings run() {
    for (source_ = 0; source_ < sources_.size(); ++source_) {
      class_ = {};
      brackets_.assign(1, {});
      for (ScriptTokens tokens(sources_[source_].code, file_); tokens.next();) match(tokens);
    }
    const std::vector<bool> is_device = slots_that_reach_a_device();
    DeviceStrings found{.sources = std::vector<DeviceStrings::Source>(sources_.size()), .keys = {}};
    for (const Use& literal : literals_) {
      if (is_device[literal.slot]) found.sources[literal.source].literals.insert(literal.token.offset);
    }
    for (const Use& key : keys_) {
      if (is_device[key.slot]) found.keys.emplace(key.token.text);
    }
    for (const auto& [slot, attribute] : attributes_) {
      if (is_device[slot])
        found.sources[attribute.source].attributes.emplace_back(attribute.owner, attribute.name);
    }
    return found;
  }

 private:
  /// Describes an open bracket. The statement itself counts as the outermost one.
  struct Bracket {
    enum class Type : std::uint8_t { other, parameters, call, single, subscript, formatting };

    Type type = Type::other;
    Slot into = kNowhere;       ///< The current item goes into this slot.
    std::int64_t position = 0;  ///< This is the position of the current item.
    Scope scope = 0;            ///< A call is to the function with this scope and name.
    std::string_view callee{};
    Slot result =
        kNowhere;  ///< The item of a `single` bracket goes on into this slot, if it is the only one.
  };
  struct Use {
    std::size_t source;
    ScriptToken token;
    Slot slot;
  };
  struct Attribute {
    std::size_t source;
    std::string_view owner;
    std::string_view name;
  };
  struct Definition {
    Scope scope = kFreeFunctions;
    std::string_view name{};
  };

  void count_step() {
    if (++steps_ > kMaxFlowSteps) fail_limit(file_, "its code passes too many values around");
  }

  Slot add_slot() {
    count_step();
    return slot_count_++;
  }

  Slot slot(Scope scope, std::string_view name, std::int64_t role = kValue) {
    const auto [known, is_new] = slots_.try_emplace({scope, role, name});
    if (is_new) known->second = add_slot();
    return known->second;
  }

  void flow(Slot from, Slot into) {
    if (into == kNowhere) return;
    count_step();
    flows_.emplace_back(into, from);
  }

  /// Returns the slot of the current class's attribute.
  Slot own_attribute(std::string_view name) {
    const Slot own = slot(class_.scope, name);
    if (attributes_.try_emplace(own, Attribute{source_, class_.name, name}).second) {
      flow(slot(kIntoAnyClass, name), own);
      flow(own, slot(kFromAnyClass, name));
    }
    return own;
  }

  /// Returns the class of an object such as `self.encoder`, if declarations give it.
  [[nodiscard]] std::optional<Scope> class_of(std::string_view name) const {
    const auto variable = objects_.find(name.substr(0, name.find('.')));
    std::optional<Scope> scope = variable == objects_.end() ? std::nullopt : variable->second;
    for (std::size_t dot = name.find('.'); scope && dot != std::string_view::npos; dot = name.find('.')) {
      name.remove_prefix(dot + 1);
      scope = classes_.of_attribute(*scope, name.substr(0, name.find('.')));
    }
    return scope;
  }

  /// Returns the slot of a name such as `device` or `self.device`. Where the class is not known, the
  /// scope `unknown` stands in for it.
  Slot slot_named(std::string_view name, Scope unknown) {
    const std::size_t dot = name.rfind('.');
    if (dot == std::string_view::npos) return slot(function_.scope, name);
    const Scope owner = class_of(name.substr(0, dot)).value_or(unknown);
    return owner == class_.scope ? own_attribute(name.substr(dot + 1)) : slot(owner, name.substr(dot + 1));
  }

  [[nodiscard]] bool in_class() const { return class_.scope != kFreeFunctions; }

  void match(const ScriptTokens& tokens) {
    const ScriptToken& token = tokens.back(0);
    const bool is_header = tokens.head().is("def") || tokens.head().is("class");
    if (tokens.position() == 1 && (is_header || brackets_.size() == 1)) start_statement(tokens);
    if (is_header && tokens.position() <= 2) return tokens.position() == 2 ? define(tokens) : void();
    if (token.type == ScriptToken::Type::string) return match_string(tokens);
    if (token.type == ScriptToken::Type::name) return match_name(tokens);
    if (token.is("(") || token.is("[") || token.is("{")) return open(tokens);
    if (token.is(")") || token.is("]") || token.is("}")) return close();
    if (token.is(",")) return next_item();
    if (token.is("=") && brackets_.size() == 1 && !targets_.empty()) assign(tokens);
  }

  void start_statement(const ScriptTokens& tokens) {
    brackets_.assign(1, {});
    targets_.clear();
    names_targets_ = true;
    if (tokens.indent() == 0) class_ = {};
  }

  void define(const ScriptTokens& tokens) {
    Definition defined{++last_scope_, tokens.back(0).text};
    if (tokens.head().is("class"))
      defined.scope = classes_.find(sources_[source_].module, defined.name).value_or(defined.scope);
    objects_.clear();
    aliases_.clear();
    function_ = defined;
    if (tokens.head().is("class")) class_ = defined;
    if (in_class())
      flow(slot(class_.scope, defined.name, kResult), slot(kFromAnyClass, defined.name, kResult));
  }

  void match_string(const ScriptTokens& tokens) {
    const Bracket& bracket = brackets_.back();
    const bool is_key = bracket.type == Bracket::Type::subscript;
    // Text such as "cuda:{}" stands for the whole call that completes it.
    const bool is_start = bracket.type == Bracket::Type::formatting && tokens.back(1).is("(") &&
                          (tokens.back(0).text.ends_with(':') || tokens.back(0).text.ends_with(":{}"));
    const Slot into = is_key || is_start ? brackets_[brackets_.size() - 2].into : bracket.into;
    if (into == kNowhere) return;
    count_step();
    (is_key ? keys_ : literals_).push_back({source_, tokens.back(0), into});
  }

  void match_name(const ScriptTokens& tokens) {
    const std::string_view name = tokens.back(0).text;
    Bracket& bracket = brackets_.back();
    if (bracket.type == Bracket::Type::parameters && tokens.precedes(':')) return add_parameter(name);
    if (bracket.type == Bracket::Type::parameters && tokens.back(1).is(":"))
      return void(objects_.try_emplace(tokens.back(2).text, classes_.find(name)));
    if (brackets_.size() == 1 && names_targets_) return match_target(tokens);
    if (tokens.precedes('(') || bracket.into == kNowhere) return;
    // A function with a long name is called through a variable.
    if (name.starts_with("__torch__.") && tokens.position() == 3) {
      count_step();
      aliases_[tokens.head().text] = name;
    } else if (!name.starts_with("CONSTANTS.")) {
      flow(slot_named(name, kFromAnyClass), bracket.into);
      if (tokens.position() == 3 && tokens.back(1).is("=")) objects_[tokens.head().text] = class_of(name);
    }
  }

  void add_parameter(std::string_view name) {
    Bracket& bracket = brackets_.back();
    bracket.into = slot(function_.scope, name);  // Its default value follows.
    flow(slot(class_.scope, function_.name, bracket.position), bracket.into);
    if (!in_class()) return;
    flow(slot(kIntoAnyClass, function_.name, bracket.position), bracket.into);
    if (bracket.position == 0) objects_[name] = class_.scope;
  }

  /// Takes a name at the start of a statement, which may turn out to be an assignment.
  void match_target(const ScriptTokens& tokens) {
    const std::string_view name = tokens.back(0).text;
    if (name == "return") {
      names_targets_ = false;
      brackets_.back().into = slot(class_.scope, function_.name, kResult);
    } else if (function_.scope == class_.scope && in_class()) {
      if (tokens.position() == 1 && tokens.precedes(':')) own_attribute(name);
    } else if (tokens.position() == 1 || tokens.back(1).is(",")) {
      count_step();
      targets_.push_back(name);
    }
  }

  /// `a, b = x, y` assigns item by item, and `a, b, = pair` unpacks.
  void assign(const ScriptTokens& tokens) {
    names_targets_ = false;
    Bracket& statement = brackets_.back();
    statement.position = 0;
    if (!tokens.back(1).is(",")) return void(statement.into = slot_named(targets_.front(), kIntoAnyClass));
    statement.into = add_slot();
    for (const std::string_view target : std::exchange(targets_, {}))
      flow(statement.into, slot_named(target, kIntoAnyClass));
  }

  void open(const ScriptTokens& tokens) {
    if (brackets_.size() > kMaxCodeNesting) fail_limit(file_, "its code is nested too deeply");
    const ScriptToken& before = tokens.back(1);
    const bool follows_name = before.type == ScriptToken::Type::name && !before.is("return");
    Bracket bracket{.into = brackets_.back().into};
    if (tokens.back(0).is("[") && (follows_name || before.is(")") || before.is("]")))
      bracket = {.type = Bracket::Type::subscript};
    else if (tokens.head().is("def") && tokens.position() == 3)
      bracket = {.type = Bracket::Type::parameters};
    else if (tokens.back(0).is("(") && follows_name && std::ranges::count(kPassingCalls, before.text) == 0)
      bracket = open_call(tokens, bracket.into);
    else if (tokens.back(0).is("(") && !follows_name && bracket.into != kNowhere)
      bracket = single(bracket.into);  // The items of a tuple have different uses, and are not followed.
    brackets_.push_back(bracket);
  }

  Bracket single(Slot result) {
    return {.type = Bracket::Type::single, .into = add_slot(), .result = result};
  }

  /// A method is called as `(object).name(...)`. The result goes into `outer`.
  Bracket open_call(const ScriptTokens& tokens, Slot outer) {
    std::string_view callee = tokens.back(1).text;
    // With a second argument the string is only a type, which a device with an index could not replace.
    if (callee == "torch.device") return single(kDeviceArgument);
    if (callee == "torch.format" || callee == "torch.add") return {.type = Bracket::Type::formatting};
    if (const auto alias = aliases_.find(callee); alias != aliases_.end()) callee = alias->second;
    const bool is_method = callee.starts_with('.');
    if (!is_method && !callee.starts_with("__torch__.")) return {};
    Bracket call{.type = Bracket::Type::call,
                 .position = is_method ? 1 : 0,
                 .scope = is_method ? class_of(tokens.back(3).text).value_or(kIntoAnyClass) : kFreeFunctions,
                 .callee = callee.substr(callee.rfind('.') + 1)};
    flow(slot(call.scope == kIntoAnyClass ? kFromAnyClass : call.scope, call.callee, kResult), outer);
    call.into = slot(call.scope, call.callee, call.position);
    return call;
  }

  void next_item() {
    Bracket& bracket = brackets_.back();
    const auto position = static_cast<std::size_t>(++bracket.position);
    if (bracket.type == Bracket::Type::call)
      bracket.into = slot(bracket.scope, bracket.callee, bracket.position);
    if (brackets_.size() == 1 && !names_targets_ && position < targets_.size())
      bracket.into = slot_named(targets_[position], kIntoAnyClass);
  }

  void close() {
    if (brackets_.size() == 1) return;
    if (brackets_.back().position == 0) flow(brackets_.back().into, brackets_.back().result);
    brackets_.pop_back();
  }

  std::vector<bool> slots_that_reach_a_device() {
    std::ranges::sort(flows_);
    std::vector<bool> reached(slot_count_);
    for (std::vector<Slot> pending{kDeviceArgument}; !pending.empty();) {
      const Slot into = pending.back();
      pending.pop_back();
      if (reached[into]) continue;
      reached[into] = true;
      for (auto edge = std::ranges::lower_bound(flows_, std::pair(into, kNowhere));
           edge != flows_.end() && edge->first == into; ++edge)
        pending.push_back(edge->second);
    }
    return reached;
  }

  std::span<const ScriptSource> sources_;
  std::string_view file_;
  ScriptClasses classes_;
  Scope last_scope_;
  std::uint64_t steps_ = 0;
  Slot slot_count_ = kDeviceArgument + 1;
  std::map<std::tuple<Scope, std::int64_t, std::string_view>, Slot> slots_;
  std::vector<std::pair<Slot, Slot>> flows_;  ///< The first slot of each pair gets the value of the second.
  std::vector<Use> literals_;
  std::vector<Use> keys_;
  std::map<Slot, Attribute> attributes_;

  // The rest describes the current place in the code.
  std::size_t source_ = 0;
  Definition class_;
  Definition function_;  ///< Before a class's first method, this is the class.
  std::map<std::string_view, std::optional<Scope>> objects_;  ///< Each variable has this class.
  std::map<std::string_view, std::string_view> aliases_;
  std::vector<Bracket> brackets_;
  std::vector<std::string_view> targets_;
  bool names_targets_ = true;  ///< If true, the statement has had no `=` and no `return` yet.
};

}  // namespace

DeviceStrings find_device_strings(std::span<const ScriptSource> sources, std::string_view file) {
  return StringFlow(sources, file).run();
}

}  // namespace ferry::detail
