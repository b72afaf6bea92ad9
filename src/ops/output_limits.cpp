#include "ops/output_limits.h"

#include "base/fail.h"
#include "base/limits.h"
#include "codec/pickle_limits.h"
#include "graph/outline.h"

namespace ferry::detail {

std::optional<std::string> warning_of_limits(const Document& document, const OutputPlan& plan,
                                             OutputFormat format, std::uint64_t compressed_size) {
  constexpr std::string_view kOutput = "The output";
  try {
    if (compressed_size != 0 && plan.layout.size() > kMaxInflatedBytes)
      fail_limit(kOutput, text("it would inflate to more than {}", human_size(kMaxInflatedBytes)));
    if (plan.pickle.opcodes == 0) return std::nullopt;
    const PickleLimits limits = PickleLimits::if_compressed_to(compressed_size);
    limits.check_opcodes(plan.pickle.opcodes, kOutput);
    limits.check_held_bytes(plan.pickle.held_bytes, kOutput);
    if (format == OutputFormat::torch && plan.layout.blobs().size() > kMaxZipRecords)
      fail_limit(kOutput, text("its zip directory has more than {}", counted(kMaxZipRecords, "record")));
    check_paths(document, kOutput);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::limit) throw;
    return text("{} It is complete, but tensorferry will refuse it, so only {}.load will open it.",
                error.cause(), to_string(format));
  }
  return std::nullopt;
}

}  // namespace ferry::detail
