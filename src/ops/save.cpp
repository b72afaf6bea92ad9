#include "ops/save.h"

#include "io/write_layout.h"
#include "ops/verify.h"

namespace ferry::detail {

void stream_output(const Document& document, const OutputPlan& plan, Sink& sink, const Progress& progress) {
  require_intact(document, plan.read_in_part, progress);
  if (const std::optional<BlobDamage> damage = write_layout(plan.layout, sink, progress)) {
    fail_damaged_storage(document, plan.blob_storages[damage->blob], damage->cause);
  }
}

void write_output(const Document& document, const OutputPlan& plan, Sink& sink, const Progress& progress) {
  stream_output(document, plan, sink, progress);
  sink.commit();
}

}  // namespace ferry::detail
