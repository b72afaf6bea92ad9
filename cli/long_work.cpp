#include "long_work.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <exception>

#include "base/text.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP};

std::atomic<int> stop_signal = 0;

struct Cancelled : std::exception {};

/// While it lives, a stop signal is only noted. Its destructor then lets that signal end the process.
class DeferredSignals {
 public:
  DeferredSignals() {
    struct sigaction note {};
    note.sa_handler = [](int signal) { stop_signal = signal; };
    note.sa_flags = static_cast<int>(SA_RESETHAND);
    for (std::size_t i = 0; i < kStopSignals.size(); ++i) {
      ::sigaction(kStopSignals.at(i), nullptr, &before_.at(i));
      // What `nohup` has switched off stays off.
      if (before_.at(i).sa_handler != SIG_IGN) ::sigaction(kStopSignals.at(i), &note, nullptr);
    }
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    for (std::size_t i = 0; i < kStopSignals.size(); ++i)
      ::sigaction(kStopSignals.at(i), &before_.at(i), nullptr);
    if (stop_signal != 0) die_by(stop_signal);
  }

 private:
  std::array<struct sigaction, kStopSignals.size()> before_{};
};

class ProgressBar {
 public:
  explicit ProgressBar(std::string_view verb) : verb_(verb) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() {
    if (drawn_) print_message("\r\x1b[K");
  }

  void update(std::uint64_t done, std::uint64_t total) {
    if (!enabled_ || total == 0 || Clock::now() < next_draw_) return;
    next_draw_ = Clock::now() + kBetweenDraws;
    const double share = std::min(1.0, static_cast<double>(done) / static_cast<double>(total));
    const std::string line = detail::text("{} [{:<{}}] {:3.0f}%  {} of {}", verb_,
                                          std::string(static_cast<std::size_t>(share * kCells), '#'), kCells,
                                          share * 100, detail::human_size(done), detail::human_size(total));
    print_message(detail::text("\r{}\x1b[K", line.substr(0, columns() - 1)));
    drawn_ = true;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kBeforeFirstDraw{400};
  static constexpr std::chrono::milliseconds kBetweenDraws{100};
  static constexpr int kCells = 30;

  /// A line that wraps could not be drawn over.
  static std::size_t columns() {
    winsize size{};
    return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
  }

  std::string_view verb_;
  bool enabled_ = is_terminal(STDERR_FILENO);
  bool drawn_ = false;
  Clock::time_point next_draw_ = Clock::now() + kBeforeFirstDraw;
};

}  // namespace

void run_long_work(std::string_view verb, const std::function<void(const Progress&)>& work) {
  const DeferredSignals signals;
  ProgressBar bar(verb);
  work([&bar](std::uint64_t done, std::uint64_t total) {
    if (stop_signal != 0) throw Cancelled();
    bar.update(done, total);
  });
}

}  // namespace ferry::cli
