#include "formats/program/script_tokens.h"

#include <algorithm>

#include "base/fail.h"
#include "base/limits.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kLongestScriptName = 4096;

}  // namespace

void ScriptTokens::skip_blanks() {
  for (; at_ < code_.size(); ++at_) {
    if (code_[at_] == '#') {
      at_ = std::min(code_.find('\n', at_), code_.size()) - 1;
    } else if (code_[at_] == '\n') {
      ++line_;
      line_start_ = at_ + 1;
      position_ = 0;
      window_ = {};
    } else if (code_[at_] != ' ' && code_[at_] != '\t' && code_[at_] != '\r') {
      return;
    }
  }
}

bool ScriptTokens::next() {
  skip_blanks();
  if (at_ >= code_.size()) return false;
  const char first = code_[at_];
  std::size_t end = at_ + 1;
  ScriptToken token{.text = code_.substr(at_, 1), .offset = at_};
  if (first == '"' || first == '\'') {
    while (end < code_.size() && code_[end] != first && code_[end] != '\n')
      end += code_[end] == '\\' ? 2U : 1U;
    token = {ScriptToken::Type::string, code_.substr(at_ + 1, end - at_ - 1), at_ + 1};
    if (end < code_.size() && code_[end] == first) ++end;
  } else if (is_name_character(first)) {
    while (end < code_.size() && is_name_character(code_[end])) ++end;
    token = {ScriptToken::Type::name, code_.substr(at_, end - at_), at_};
    if (token.text.size() > kLongestScriptName) fail_limit(file_, "its code has an overlong name");
  }
  if (position_++ == 0) {
    head_ = token;
    indent_ = at_ - line_start_;
  }
  at_ = end;
  std::shift_right(window_.begin(), window_.end(), 1);
  window_.front() = token;
  if (++count_ >= kMaxPickleSteps)
    fail_limit(file_, text("its code has more than {}", counted(kMaxPickleSteps, "token")));
  return true;
}

bool ScriptTokens::precedes(char c) const {
  const std::size_t at = code_.find_first_not_of(' ', at_);
  return at != std::string_view::npos && code_[at] == c;
}

bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '.' ||
         static_cast<unsigned char>(c) >= 0x80;
}

}  // namespace ferry::detail
