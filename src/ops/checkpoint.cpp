#include "tensorferry/checkpoint.h"

#include "formats/formats.h"
#include "inventory/inventory.h"
#include "ops/cast.h"
#include "ops/edit.h"
#include "ops/save.h"
#include "ops/verify.h"

namespace ferry {

Checkpoint::Checkpoint(std::unique_ptr<detail::Document> document) : document_(std::move(document)) {}
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

Checkpoint Checkpoint::open(const std::filesystem::path& path) {
  return Checkpoint(std::make_unique<detail::Document>(detail::open_document(path)));
}

Inventory Checkpoint::inventory(const std::vector<std::string>& selectors) const {
  return detail::make_inventory(*document_, selectors);
}

EditReport Checkpoint::edit(const Edits& edits) { return detail::apply_edits(*document_, edits); }

SaveReport Checkpoint::save(const std::filesystem::path& path, const SaveOptions& options) const {
  detail::refuse_own_part(*document_, path);
  const detail::OutputPlan plan =
      detail::plan_output(*document_, options.format.value_or(detail::format_for_name(path)));
  detail::write_output(*document_, plan, *detail::create_file(path, options.durable), options.progress);
  SaveReport report{plan.layout.size(), plan.warnings};
  for (std::string& warning : detail::overflow_warnings(*document_))
    report.warnings.push_back(std::move(warning));
  return report;
}

VerifyReport Checkpoint::verify(const Progress& progress) const {
  return detail::verify_document(*document_, progress);
}

}  // namespace ferry
