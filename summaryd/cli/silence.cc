#include <unistd.h>

#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "runtime/base/names.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/render.h"
#include "summaryd/alerts/silences.h"
#include "summaryd/cli/admin.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/table.h"
#include "summaryd/config/words.h"

namespace summaryd::cli {
namespace {

absl::StatusOr<v1::UpdateSilencesRequest> RequestOf(const SilenceFlags& flags) {
  v1::UpdateSilencesRequest request;
  request.set_remove(RepairUtf8(flags.remove));
  v1::Silence silence;
  for (const std::string& glob : flags.runs) silence.add_runs(RepairUtf8(glob));
  for (const std::string& glob : flags.tensors) silence.add_tensors(RepairUtf8(glob));
  for (const std::string& word : flags.reasons) silence.add_reasons(RepairUtf8(word));
  for (const std::string& name : flags.rules) silence.add_rules(RepairUtf8(name));
  silence.set_incident(RepairUtf8(absl::AsciiStrToLower(flags.incident)));
  silence.set_comment(RepairUtf8(flags.comment));
  if (flags.duration.empty()) {
    if (silence.ByteSizeLong() > 0)
      return Invalid("say how long the silence lasts, as in --for 2h");
    return request;
  }
  SUMMARYD_ASSIGN_OR_RETURN(const Duration duration, ParseDuration(flags.duration));
  silence.set_until_unix_seconds(UnixSeconds() + std::chrono::duration<double>(duration).count());
  *request.mutable_add() = std::move(silence);
  return request;
}

absl::StatusOr<v1::UpdateSilencesResponse> Update(const SilenceFlags& flags) {
  SUMMARYD_ASSIGN_OR_RETURN(const v1::UpdateSilencesRequest request, RequestOf(flags));
  if (!flags.logdir.empty()) {
    SUMMARYD_RETURN_IF_ERROR(ListDirectory(flags.logdir).status());
    return UpdateSilences(flags.logdir, request, UserName(geteuid()));
  }
  std::string address = ChosenAddress(flags.address);
  if (address.empty()) address = kDefaultAddress;
  SUMMARYD_RETURN_IF_ERROR(CheckAddress(address));
  const absl::StatusOr<std::string> bytes =
      CallAsAdmin(address, "/summaryd.v1.Silences/UpdateSilences", request.SerializeAsString(),
                  std::chrono::seconds(10));
  if (absl::IsUnavailable(bytes.status())) {
    return Invalid("no daemon answers at %s; give its --address, or the --logdir of the runs",
                   address);
  }
  SUMMARYD_RETURN_IF_ERROR(bytes.status());
  v1::UpdateSilencesResponse response;
  if (!response.ParseFromString(*bytes)) return absl::InternalError("the answer is no summaryd's");
  return response;
}

}  // namespace

int Silence(const SilenceFlags& flags) {
  const absl::StatusOr<v1::UpdateSilencesResponse> response = Update(flags);
  if (!response.ok()) return Fail(response.status());
  if (!response->warning().empty()) Tell("warning: " + Printable(response->warning(), 1000));
  std::vector<TablePrinter::Row> rows = {{"ID", "UNTIL", "MUTES", "SET BY", "COMMENT"}};
  for (const v1::Silence& silence : response->silences()) {
    const TablePrinter::Row& row = rows.emplace_back(TablePrinter::Row{
        Printable(silence.id()), Timestamp(silence.until_unix_seconds()), FiltersOf(silence),
        Printable(silence.set_by()), Printable(silence.comment())});
    if (silence.id() == response->added()) {
      std::cout << "Silence " << row[0] << " mutes " << row[2] << " until " << row[1] << ".\n";
      return 0;
    }
  }
  if (!flags.remove.empty()) {
    std::cout << "Removed silence " << Printable(flags.remove) << ".\n";
  } else if (rows.size() == 1) {
    std::cout << "No silence is in force.\n";
  } else {
    TablePrinter().Print(rows);
  }
  return 0;
}

}  // namespace summaryd::cli
