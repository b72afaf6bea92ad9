#include "ops/save.h"

#include "base/fail.h"
#include "io/transfer/write_layout.h"
#include "ops/verify.h"

namespace ferry::detail {

void refuse_own_part(const Document& document, const std::filesystem::path& path) {
  for (const std::filesystem::path& part : document.parts) {
    if (std::error_code ignored; !std::filesystem::equivalent(part, path, ignored)) continue;
    fail(ErrorKind::unsupported,
         text("{} is a part of the sharded input, which replacing it would break.", escaped(path.string())),
         "Choose another name. To replace all the shards, give `ferry convert` their folder and "
         "--max-shard-size.");
  }
}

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
