#include "long_work.h"

#include <algorithm>
#include <chrono>
#include <exception>

#include "base/cancellation.h"
#include "base/text.h"
#include "os/os.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

struct Cancelled : std::exception {};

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

  /// The bar is cut to this width, because a line that wraps cannot be redrawn.
  static std::size_t columns() {
    const std::size_t known = detail::os::terminal_columns(detail::os::Stream::error);
    return known > 0 ? known : 80;
  }

  std::string_view verb_;
  bool enabled_ = takes_escape_sequences(detail::os::Stream::error);
  bool drawn_ = false;
  Clock::time_point next_draw_ = Clock::now() + kBeforeFirstDraw;
};

}  // namespace

void run_long_work(std::string_view verb, const std::function<void(const Progress&)>& work) {
  detail::os::defer_stop_signals([&](bool (*stop_requested)()) {
    ProgressBar bar(verb);
    const detail::CancellationScope cancellation([&] {
      if (stop_requested()) throw Cancelled();
    });
    work([&](std::uint64_t done, std::uint64_t total) {
      if (stop_requested()) throw Cancelled();
      bar.update(done, total);
    });
  });
}

}  // namespace ferry::cli
