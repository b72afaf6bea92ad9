#include "base/fail.h"

#include <cerrno>
#include <string>
#include <system_error>

namespace ferry::detail {
namespace {

std::string_view remedy_for(int code) {
  switch (code) {
    case ENOENT:
    case ENOTDIR: return "Check the spelling, and that its folder exists.";
    case EACCES:
    case EPERM: return "Check the permissions of the file and its folder.";
    case EROFS: return "Choose a place that can be written to.";
#if defined(EDQUOT)
    case EDQUOT:
#endif
    case ENOSPC:
      return "Free some space or choose another disk. A file that is replaced needs room for both copies.";
    case EFBIG:
      return "Raise the file size limit (ulimit -f), or choose a file system that takes larger files.";
    case EISDIR: return "Give the name of a file, not of a folder.";
    case ELOOP: return "Check where its symbolic links point.";
    case EMFILE: return "Raise the limit on open files (ulimit -n).";
    case EIO: return "Check the disk or the network mount, then try again.";
    default: return {};
  }
}

}  // namespace

void fail(ErrorKind kind, std::string_view cause, std::string_view remedy) {
  throw Error(kind, std::string(cause), std::string(remedy));
}

void fail_system(int code, std::string_view action, std::string_view file) {
  const std::string reason = std::generic_category().message(code);
  throw Error(ErrorKind::io, text("cannot {} {}: {}.", action, file, reason), std::string(remedy_for(code)),
              code);
}

DamageError::DamageError(std::string_view file, std::string_view detail)
    : Error(ErrorKind::damaged, text("{} is damaged: {}.", file, detail),
            "Copy or download it again, or restore it from a backup."),
      detail_(std::make_shared<const std::string>(detail)) {}

void fail_damaged(std::string_view file, std::string_view detail) { throw DamageError(file, detail); }

void fail_truncated(std::string_view file, std::string_view detail) {
  fail(ErrorKind::damaged, text("{} is truncated: {}.", file, detail),
       "The download, copy or save that made it did not finish. Fetch it again, or use an earlier "
       "checkpoint.");
}

void fail_limit(std::string_view file, std::string_view detail) {
  fail(ErrorKind::limit, text("{} is beyond a limit: {}.", file, detail),
       "Real checkpoints stay far below this, so it may be damaged. If you trust it, use torch.load and "
       "torch.save.");
}

}  // namespace ferry::detail
