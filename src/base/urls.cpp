#include "base/urls.h"

#include <utility>

#include "base/fail.h"

namespace ferry::detail {
namespace {

// A plain pointer has no destructor, which MinGW would run after it has freed the thread's variables.
thread_local const std::shared_ptr<UrlSystem>* current_url_system = nullptr;

}  // namespace

void until_uploaded(const std::function<void()>& write) {
  for (;;) {
    try {
      return write();
    } catch (const UploadBrokenOff&) {
      continue;
    }
  }
}

UrlScope::UrlScope(std::shared_ptr<UrlSystem> system)
    : system_(std::move(system)), outer_(std::exchange(current_url_system, &system_)) {}

UrlScope::~UrlScope() { current_url_system = outer_; }

bool has_url_system() { return current_url_system != nullptr && *current_url_system != nullptr; }

std::shared_ptr<UrlSystem> url_system(const std::filesystem::path& url) {
  if (has_url_system()) return *current_url_system;
  const std::string whole = url.string();  // Only its start is shown, since the rest may hold a password.
  fail(ErrorKind::unsupported,
       text("{}//... is a URL, which only the command and the Python package can use.",
            escaped(whole.substr(0, whole.find('/')))),
       "Use a local file. In C++, Checkpoint::from_reader and save_to also work with a client of your own.");
}

}  // namespace ferry::detail
