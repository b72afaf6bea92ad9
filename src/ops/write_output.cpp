#include "ops/write_output.h"

#include "io/transfer/reflink.h"
#include "ops/verify.h"

namespace ferry::detail {

std::uint64_t write_output(const Document& document, const OutputPlan& plan, Sink& sink,
                           const Progress& progress, Reflinks reflinks) {
  require_intact(document, plan.read_in_part, progress);
  std::uint64_t cloned = 0;
  const std::optional<BlobDamage> damage =
      reflinks == Reflinks::yes ? write_layout_with_reflinks(plan.layout, sink, progress, cloned)
                                : write_layout(plan.layout, sink, progress);
  if (damage) fail_damaged_storage(document, plan.blob_storages[damage->blob], damage->cause);
  return cloned;
}

}  // namespace ferry::detail
