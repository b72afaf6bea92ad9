// Throws errors in the project's standard form: what was found and where, then what to do next.
#pragma once

#include <string_view>

#include "base/text.h"
#include "tensorferry/error.h"

namespace ferry::detail {

/// `cause` and `remedy` are whole sentences. Lines of the remedy are indented under the cause.
[[noreturn]] void fail(ErrorKind kind, std::string_view cause, std::string_view remedy = {});

/// Throws "cannot ACTION FILE: REASON.", with a remedy that suits the errno value `code`.
[[noreturn]] void fail_system(int code, std::string_view action, std::string_view file);

/// Reads "FILE is damaged: DETAIL.", and keeps the detail for a caller that reports it in other words.
class DamageError : public Error {
 public:
  DamageError(std::string_view file, std::string_view detail);

  [[nodiscard]] const std::string& detail() const { return *detail_; }

 private:
  std::shared_ptr<const std::string> detail_;  // It is shared so that copying the exception cannot throw.
};

/// Throws a DamageError.
[[noreturn]] void fail_damaged(std::string_view file, std::string_view detail);

/// Throws "FILE is truncated: DETAIL."
[[noreturn]] void fail_truncated(std::string_view file, std::string_view detail);

/// Throws "FILE is beyond a limit: DETAIL."
[[noreturn]] void fail_limit(std::string_view file, std::string_view detail);

}  // namespace ferry::detail
