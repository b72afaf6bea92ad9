#include "ops/write_output.h"

#include "io/transfer/write_layout.h"
#include "ops/verify.h"

namespace ferry::detail {

void write_output(const Document& document, const OutputPlan& plan, Sink& sink, const Progress& progress) {
  require_intact(document, plan.read_in_part, progress);
  if (const std::optional<BlobDamage> damage = write_layout(plan.layout, sink, progress)) {
    fail_damaged_storage(document, plan.blob_storages[damage->blob], damage->cause);
  }
}

}  // namespace ferry::detail
