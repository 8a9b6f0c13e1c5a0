#include "summaryd/alerts/silences.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/grouping.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/alerts/journal.h"
#include "summaryd/alerts/render.h"
#include "summaryd/config/words.h"
#include "summaryd/events/framing.h"

namespace summaryd {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFolder = ".summaryd-silences";
constexpr size_t kMaxSilenceBytes = 64 * kKiB;
constexpr size_t kMaxSilences = 1000;

// Each silence is a file that is named by its id and holds one frame. A torn file is skipped.
std::vector<v1::Silence> ReadFolder(const std::string& folder) {
  std::vector<v1::Silence> silences;
  const auto directory =
      RealDisk().Open({.root = folder, .relative = kFolder}, Disk::IfMissing::kFail);
  if (!directory.ok()) return silences;
  for (const std::string& name : (*directory)->List().value_or(std::vector<std::string>())) {
    auto silence =
        ParseFramed<v1::Silence>((*directory)->ReadFile(name, 2 * kMaxSilenceBytes).value_or(""));
    if (silence.id() == name) silences.push_back(std::move(silence));
  }
  return silences;
}

bool InForce(const v1::Silence& silence) { return silence.until_unix_seconds() > UnixSeconds(); }

absl::Status Write(const std::string& folder, v1::Silence& silence) {
  if (!InForce(silence) || std::isinf(silence.until_unix_seconds())) {
    return Invalid("the silence needs an end that is in the future");
  }
  if (silence.ByteSizeLong() > kMaxSilenceBytes) return Invalid("the silence is over 64 KiB");
  for (std::string& word : *silence.mutable_reasons()) {
    SUMMARYD_ASSIGN_OR_RETURN(const int reason, ParseKeyword(word, ReasonWords(), "reason"));
    word = ReasonWords()[reason];
  }
  silence.set_id(Hex(RandomId()).substr(0, 8));
  std::string bytes;
  AppendFrame(silence, bytes);
  SUMMARYD_ASSIGN_OR_RETURN(
      const std::unique_ptr<Directory> directory,
      RealDisk().Open({.root = folder, .relative = kFolder}, Disk::IfMissing::kCreate));
  SUMMARYD_ASSIGN_OR_RETURN(const std::unique_ptr<File> file,
                            directory->Open(silence.id(), Directory::Mode::kCreate));
  SUMMARYD_RETURN_IF_ERROR(file->Append(bytes));
  SUMMARYD_RETURN_IF_ERROR(file->Sync());
  return directory->Sync();
}

bool IsRecorded(const std::string& folder, const std::string& start_of_id) {
  const auto is_meant = [&](const v1::Incident& one) { return one.id().starts_with(start_of_id); };
  return !ForEachFolder({.root = folder, .relative = ""}, [&](const Location& run) {
    JournalReader reader;
    reader.ReadFolder(RealDisk(), run);
    return std::ranges::none_of(reader.Incidents(), is_meant);
  });
}

}  // namespace

absl::StatusOr<v1::UpdateSilencesResponse> UpdateSilences(const std::string& folder,
                                                          const v1::UpdateSilencesRequest& request,
                                                          const std::string& who) {
  v1::UpdateSilencesResponse response;
  bool removed = false;
  for (v1::Silence& silence : ReadFolder(folder)) {
    const bool unwanted = silence.id() == request.remove();
    if (!unwanted && InForce(silence)) {
      *response.add_silences() = std::move(silence);
      continue;
    }
    const fs::path path = fs::path(folder) / kFolder / silence.id();
    std::error_code error;
    fs::remove(path, error);
    if (unwanted && error) return SystemError("remove", path.string(), error.value());
    removed |= unwanted;
  }
  if (!request.remove().empty() && !removed) {
    return absl::NotFoundError("there is no silence " + Quoted(request.remove()));
  }
  if (request.has_add()) {
    if (std::cmp_greater_equal(response.silences_size(), kMaxSilences)) {
      return absl::ResourceExhaustedError("there are 1,000 silences already");
    }
    v1::Silence& added = *response.add_silences() = request.add();
    added.set_set_by(who);
    SUMMARYD_RETURN_IF_ERROR(Write(folder, added));
    response.set_added(added.id());
    // An unknown incident is no error: on a full disk, its message is sent before it is recorded.
    if (!added.incident().empty() && !IsRecorded(folder, added.incident())) {
      response.set_warning("no incident " + Quoted(added.incident()) +
                           " is recorded in that logdir; `summaryd alerts` lists the ids");
    }
  }
  std::ranges::sort(*response.mutable_silences(), {}, &v1::Silence::until_unix_seconds);
  return response;
}

std::vector<v1::Silence> SilencesOver(const Location& run, bool past_root) {
  std::vector<v1::Silence> silences;
  for (fs::path folder = run.path();; folder = folder.parent_path()) {
    std::error_code ignored;
    if (folder.native().size() < run.root.size() &&
        (!past_root || (fs::status(folder, ignored).permissions() & fs::perms::others_write) !=
                           fs::perms::none)) {
      break;
    }
    std::ranges::copy_if(ReadFolder(folder), std::back_inserter(silences), InForce);
    if (!folder.has_relative_path()) break;
  }
  return silences;
}

std::string FiltersOf(const v1::Silence& silence) {
  std::string text;
  const auto add = [&](const char* what, const auto& values) {
    for (const std::string& value : values) {
      if (!value.empty())
        absl::StrAppend(&text, text.empty() ? "" : ", ", what, " ", Quoted(value));
    }
  };
  add("incident", std::array{silence.incident()});
  add("run", silence.runs());
  add("tensor", silence.tensors());
  add("reason", silence.reasons());
  add("rule", silence.rules());
  return text.empty() ? "everything" : text;
}

std::string Describe(const v1::Silence& silence) {
  return absl::StrCat("silence ", Printable(silence.id()), ", set by ",
                      silence.set_by().empty() ? "an unknown user" : Printable(silence.set_by()),
                      ", mutes ", FiltersOf(silence), " until ",
                      Timestamp(silence.until_unix_seconds()));
}

bool Mutes(const v1::Silence& silence, const v1::Incident& incident) {
  // Every tensor must match, or muting a harmless metric would mute the loss that is listed under
  // it.
  const auto matches = [&](const v1::Incident::Tensor& tensor) {
    return AnyGlobMatches(silence.tensors(), tensor.name());
  };
  // A silence for an incident's tensors does not cover the job's failure that is listed under it.
  const bool failed = incident.has_first() && incident.has_exit() && !IsStop(incident.exit());
  if (failed &&
      (!silence.tensors().empty() || !silence.incident().empty() || !silence.rules().empty()))
    return false;
  const Reason exit_reason = incident.exit().kind() == v1::Exit::KIND_FAILED
                                 ? v1::Incident::REASON_FAILED
                                 : v1::Incident::REASON_DIED;
  const bool tensors_match =
      silence.tensors().empty() ||
      (incident.has_first() && matches(incident.first()) &&
       std::ranges::all_of(incident.followed(), matches) &&
       // `followed` lists only 50 tensors, but a loss is always among the names.
       std::ranges::all_of(incident.names(), [&](const std::string& name) {
         return !IsLossTag(name) || AnyGlobMatches(silence.tensors(), name) ||
                !incident.first().subrun().empty();
       }));
  return tensors_match && incident.id().starts_with(silence.incident()) &&
         AnyGlobMatches(silence.runs(), incident.run()) &&
         AnyGlobMatches(silence.reasons(), WordOf(incident.reason())) &&
         (!failed || AnyGlobMatches(silence.reasons(), WordOf(exit_reason))) &&
         AnyGlobMatches(silence.rules(), RuleOf(incident));
}

}  // namespace summaryd
