#include "summaryd/view/logdir_view.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "runtime/base/limits.h"
#include "summaryd/alerts/remedies.h"
#include "summaryd/alerts/render.h"
#include "summaryd/config/words.h"
#include "summaryd/store/run_folders.h"

namespace summaryd {
namespace {

constexpr size_t kMaxOpenGrids = 4;

std::string NameOf(const std::string& folder) { return folder.empty() ? "." : folder; }
std::string FolderNamed(const std::string& name) { return name == "." ? "" : name; }

// How many levels a folder lies below its run's own, as that of a rank or a sub-run does.
ptrdiff_t DepthOf(const std::string& folder, const v1::StreamHeader& header) {
  const bool is_home = RoleOf(std::filesystem::path(folder).filename(), header) ==
                       v1::StreamHeader::FOLDER_ROLE_HOME;
  return (is_home ? 0 : 1) + std::ranges::distance(std::filesystem::path(header.subrun())) +
         (header.rank() > 0 ? 1 : 0);
}

// The run's own folder, or the logdir if that lies above it.
std::string BaseOf(const std::string& folder, const v1::StreamHeader& header) {
  std::filesystem::path path = folder;
  for (ptrdiff_t parts = DepthOf(folder, header); parts > 0; --parts) path = path.parent_path();
  return path;
}

Json GistOf(const v1::Incident& incident) {
  return {{"id", incident.id()},
          {"reason", WordOf(incident.reason())},
          {"severity", WordOf(incident.severity())},
          {"state", WordOf(incident.state())},
          {"step", incident.step()},
          {"revision", incident.revision()},
          {"message", Headline(incident)}};
}

}  // namespace

Json ParseQuestion(const std::string& text) {
  return Json::parse(text.size() > 16 * kKiB ? "" : text, nullptr, /*allow_exceptions=*/false);
}

Json LogdirView::Answer(const Json& question, Covers covers) try {
  const std::string what = question.at("what");
  if (what == "overview") return Overview(covers);
  const std::string name = question.at(what == "incident" ? "run" : "folder");
  if (!covers(FolderNamed(name))) return {{"error", "this token may not read that run"}};
  if (what == "incident") return Incident(name, question.at("id"));
  const bool is_around = question.contains("around") && !question["around"].is_null();
  return HeatMap(name, question.value("kind", ""),
                 std::clamp(question.value("columns", 100), 10, 400),
                 is_around ? std::optional(question["around"].get<int64_t>()) : std::nullopt);
} catch (const Json::exception& error) {
  return {{"error", error.what()}};
}

void LogdirView::List() {
  if (Now() < listed_ + std::chrono::milliseconds(500)) return;
  if (!source_) source_ = OpenSource(logdir_, {}).value_or(nullptr);
  if (!source_) return;  // TensorBoard may be started before the job.
  files_ = ListByFolder(*source_);
  listed_ = Now();
}

const LogdirView::FileSummary& LogdirView::SummaryOf(const SourceFile& file) {
  FileSummary& summary = summaries_[file.path];
  if (std::exchange(summary.size, file.size) == file.size) return summary;
  const auto scan = [&](uint64_t offset, size_t size, EventsOfFrames::OnEvent on_event) {
    const absl::StatusOr<std::string> bytes = source_->Read(file.path, offset, size);
    if (bytes.ok()) {
      FrameScanner(offset).Scan(*bytes, EventsOfFrames(on_event));
    } else {
      summary.size = 0;  // The next call tries again.
    }
  };
  if (!summary.header) {
    scan(0, 16 * kKiB, [&](const Event& event, uint64_t, uint64_t) {
      if (!event.stream.empty() && !summary.header)
        summary.header.emplace().ParseFromString(std::string(event.stream));
    });
  }
  // It starts in the middle of a record, which the scanner takes for damage and passes.
  const size_t tail = std::min<uint64_t>(file.size, 256 * kKiB);
  scan(file.size - tail, tail, [&](const Event& event, uint64_t, uint64_t) {
    summary.has_values |= event.has_summary;
    if (event.has_summary || !event.fact.empty())
      summary.last_step = std::max(summary.last_step.value_or(event.step), event.step);
  });
  return summary;
}

const LogdirView::Journals& LogdirView::JournalsIn(const std::string& folder,
                                                   const std::vector<std::string>& run_folders) {
  const Location location = {.root = absl::StrCat(logdir_, "/", folder), .relative = ""};
  Journals& journals = journals_[folder];
  if (const uint64_t size = SizeOfJournals(location.path());
      std::exchange(journals.size, size) != size) {
    JournalReader reader;
    if (!reader.ReadFolder(RealDisk(), location)) journals.size = 0;  // The next call tries again.
    journals.incidents = reader.Incidents();
    journals.problems = reader.problems();
  }
  // A healthy run has no journal either, but it has a lock file unless it is a copy. The journal of
  // a rank or a sub-run is in a folder above, which may be outside the logdir.
  const auto is_copy = [&](const std::string& name) {
    const v1::StreamHeader header = HeaderOf(files_.at(name));
    return access(absl::StrCat(logdir_, "/", name, "/", kFolderLockName).c_str(), F_OK) != 0 ||
           DepthOf(name, header) > std::ranges::distance(std::filesystem::path(name));
  };
  if (!journals.incidents.empty() && !journals.rebuilt) return journals;
  if (!journals.rebuilt && std::ranges::none_of(run_folders, is_copy)) return journals;
  if (!journals.rebuilt) journals.rebuilt.emplace();
  for (const std::string& name : run_folders) journals.rebuilt->Read(*source_, files_.at(name));
  journals.incidents = journals.rebuilt->Incidents();
  if (!journals.incidents.empty())
    journals.problems = {
        "the run's hidden files are missing, so its incidents come from its event files, by the "
        "default rules"};
  return journals;
}

v1::StreamHeader LogdirView::HeaderOf(const std::vector<SourceFile>& files) {
  for (const SourceFile& file : files) {
    if (const auto& header = SummaryOf(file).header) return *header;
  }
  return {};
}

Json LogdirView::Overview(Covers covers) {
  List();
  struct Run {
    Json folders = Json::array();
    std::optional<int64_t> last_step;
    double modified_unix_seconds = 0;
    std::vector<std::string> our_folders;
    bool has_other_writers = false;
  };
  std::map<std::string, Run> runs;
  for (const auto& [folder, files] : files_) {
    const v1::StreamHeader header = HeaderOf(files);
    if (!covers(BaseOf(folder, header))) continue;
    Run& run = runs[BaseOf(folder, header)];
    run.folders.push_back(
        {{"name", NameOf(folder)}, {"rank", header.rank()}, {"subrun", header.subrun()}});
    if (header.stream_id() != 0) run.our_folders.push_back(folder);
    for (const SourceFile& file : files) {
      run.has_other_writers |= !SummaryOf(file).header && SummaryOf(file).has_values;
      run.last_step = std::max(run.last_step, SummaryOf(file).last_step);
      run.modified_unix_seconds = std::max(run.modified_unix_seconds, file.modified_unix_seconds);
    }
  }
  Json listed = Json::array();
  for (auto& [folder, run] : runs) {
    const Journals& journals = JournalsIn(folder, run.our_folders);
    Json incidents = Json::array();
    for (const v1::Incident& incident : journals.incidents) incidents.push_back(GistOf(incident));
    listed.push_back({{"name", NameOf(folder)},
                      {"folders", std::move(run.folders)},
                      {"last_step", run.last_step.value_or(0)},
                      {"modified", run.modified_unix_seconds},
                      {"checked", !run.our_folders.empty() && !run.has_other_writers},
                      {"problems", journals.problems},
                      {"incidents", std::move(incidents)}});
  }
  return {{"logdir", logdir_}, {"runs", std::move(listed)}};
}

Json LogdirView::Incident(const std::string& run, const std::string& id) {
  // Only what a listing has found is read, whatever the page asks for.
  if (!journals_.contains(FolderNamed(run))) Overview(CoversAll);
  if (!journals_.contains(FolderNamed(run))) return {};
  const std::vector<v1::Incident>& incidents = JournalsIn(FolderNamed(run)).incidents;
  const auto incident = std::ranges::find(incidents, id, &v1::Incident::id);
  if (incident == incidents.end()) return {};
  Json json = ToJson(*incident);
  const auto annotate = [](const v1::Incident::Tensor& tensor, Json& object) {
    object["what"] = tensor.has_watched()
                         ? DescribeSubject(tensor.name(), tensor.watched().subject())
                         : tensor.name();
    object["subject"] = tensor.has_watched() ? Json(tensor.watched().subject()) : Json();
  };
  if (incident->has_first()) annotate(incident->first(), json["first"]);
  for (int i = 0; i < incident->followed_size(); ++i)
    annotate(incident->followed(i), json["followed"][i]);
  json["last_values_label"] = RecentLabel(incident->first());
  // An op has no earlier values of its own, so show those of its module.
  if (incident->first().recent().empty() && incident->followed_size() > 0 &&
      incident->first().has_watched() && incident->followed(0).name() == incident->first().name()) {
    json["last_values"] = ToJson(incident->followed(0).recent());
    json["last_values_label"] = "its output's " + RecentLabel(incident->followed(0));
  }
  json["replay_note"] = OrNull(incident->first().watched().note());
  json["remedies"] = Remedies(*incident);
  json["names_no_rank"] = incident->names_no_rank();
  json["ending"] =
      incident->has_exit() && incident->has_first() ? Json(Describe(incident->exit())) : Json();
  return json;
}

Json LogdirView::HeatMap(const std::string& folder, const std::string& kind, size_t most,
                         std::optional<int64_t> around) {
  List();
  const auto files = files_.find(FolderNamed(folder));
  if (files == files_.end()) return FolderGrids().View(kind, most, around);
  auto grids = std::ranges::find(grids_, folder, &decltype(grids_)::value_type::first);
  if (grids == grids_.end()) grids = grids_.emplace(grids_.end(), folder, FolderGrids());
  grids_.splice(grids_.begin(), grids_, grids);
  if (grids_.size() > kMaxOpenGrids) grids_.pop_back();
  grids->second.Update(*source_, files->second);
  return grids->second.View(kind, most, around);
}

}  // namespace summaryd
