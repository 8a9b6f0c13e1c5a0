// `summaryd check`.
#include <iostream>

#include "absl/strings/str_cat.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/table.h"
#include "summaryd/follow/audit.h"

namespace summaryd::cli {
namespace {

Json ToJson(const Audit& audit) {
  Json onsets = Json::array();
  for (const Audit::Onset& onset : audit.onsets) {
    onsets.push_back({{"run", onset.run},
                      {"tag", onset.tag},
                      {"step", onset.step},
                      {"nan", onset.counts.nan},
                      {"pos_inf", onset.counts.pos_inf},
                      {"neg_inf", onset.counts.neg_inf},
                      {"size", onset.counts.size},
                      {"file", onset.file}});
  }
  Json errors = Json::array();
  for (const Audit::Error& error : audit.errors) {
    errors.push_back({{"file", OrNull(error.file)},
                      {"offset", error.offset ? Json(*error.offset) : Json()},
                      {"error", error.what}});
  }
  return {{"files", audit.files},
          {"values", audit.values},
          {"nonfinite", std::move(onsets)},
          {"errors", std::move(errors)}};
}

std::string ValueOf(const Counts& counts) {
  return counts.size > 1 ? Describe(counts) : DescribeKinds(counts);
}

void Print(const Audit& audit) {
  std::vector<TablePrinter::Row> rows = {{"RUN", "TAG", "FIRST STEP", "VALUE"}};
  for (const Audit::Onset& onset : audit.onsets)
    rows.push_back({Printable(onset.run), Printable(onset.tag), absl::StrCat(onset.step),
                    ValueOf(onset.counts)});
  if (rows.size() > 1) TablePrinter().Print(rows);
  std::cout << "Checked " << Plural(audit.values, "value") << " in "
            << Plural(audit.files, "event file") << ": "
            << (audit.onsets.empty() ? "all are finite"
                                     : Plural(audit.onsets.size(), "tag") + " went non-finite")
            << ".\n";
}

}  // namespace

int Check(const std::string& source, const std::string& ssh, bool json) {
  SourceOptions options;
  options.ssh = ssh;
  const absl::StatusOr<std::unique_ptr<Source>> opened = OpenSource(source, options);
  const absl::StatusOr<Audit> audit = opened.ok() ? AuditSource(**opened) : opened.status();
  if (!audit.ok()) return Fail(audit.status());
  for (const std::string& path : audit->other_files)
    Tell("note: " + Quoted(path) + " is no event file, so it is passed over");
  // A script that was given the wrong folder must not hear that all is well.
  if (audit->files == 0 && audit->errors.empty())
    return Fail(Invalid("there is no event file in %s", Quoted(source)));
  if (json) {
    std::cout << Dump(ToJson(*audit), 2) << '\n';
  } else {
    Print(*audit);
  }
  std::cout.flush();
  for (const Audit::Error& error : audit->errors) {
    Tell(error.offset ? absl::StrCat(Printable(error.file, 1000), " is corrupt at offset ",
                                     *error.offset, ": ", error.what)
                      : Printable(error.what, 1000));
  }
  if (!audit->errors.empty()) return 2;
  return audit->onsets.empty() ? 0 : 1;
}

}  // namespace summaryd::cli
