#include "summaryd/follow/audit.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "runtime/base/status.h"
#include "summaryd/events/event_reader.h"
#include "summaryd/events/records.h"

namespace summaryd {
namespace {

constexpr size_t kMaxErrorsInFile = 10;

class Auditor {
 public:
  void Read(Source& source, const SourceFile& file) {
    if (IsOtherKindOfFile(source, file).value_or(false)) {
      audit_.other_files.push_back(file.path);
      return;
    }
    file_ = &file;
    unchecked_.clear();
    const size_t errors_before = audit_.errors.size();
    FrameScanner scanner;
    const absl::Status status = ReadEvents(
        source, file, scanner, [&](const Event& event, uint64_t, uint64_t) { Observe(event); },
        [&](uint64_t offset, std::string_view what) {
          if (audit_.errors.size() < errors_before + kMaxErrorsInFile)
            audit_.errors.push_back(
                {.file = file.path, .offset = offset, .what = std::string(what)});
        });
    if (!status.ok())
      audit_.errors.push_back(
          {.file = file.path, .offset = std::nullopt, .what = MessageOf(status)});
    ++audit_.files;
  }

  Audit Finish() && {
    std::multimap<std::pair<std::string, int64_t>, Audit::Onset> sorted;
    for (const Audit::Onset& onset : std::exchange(audit_.onsets, {}))
      sorted.emplace(std::pair(onset.run, onset.step), onset);
    for (auto& [key, onset] : sorted) audit_.onsets.push_back(std::move(onset));
    return std::move(audit_);
  }

 private:
  void Observe(const Event& event) {
    for (const EventValue& value : event.values) {
      const absl::string_view tag(value.tag.data(), value.tag.size());
      if (value.is_tensor() && value.plugin && !IsCheckedPlugin(*value.plugin))
        unchecked_.emplace(tag);
      if (value.reading.counts.size == 0 || (value.is_tensor() && unchecked_.contains(tag)))
        continue;
      ++audit_.values;
      if (value.reading.counts.nonfinite() > 0) Note(value.tag, event.step, value.reading.counts);
    }
    // summaryd's own histograms and images hold only what is finite, and a finding has the rest.
    if (event.fact.empty()) return;
    if (v1::Record fact;
        fact.ParseFromString(std::string(event.fact)) && fact.finding().has_counts() &&
        fact.finding().harm() != v1::Finding::HARM_NONE && !fact.finding().recovered()) {
      Note(fact.tag(), fact.step(), FromProto(fact.finding().counts()));
    }
  }

  void Note(std::string_view tag, int64_t step, const Counts& counts) {
    const auto [place, is_new] =
        places_.try_emplace({FolderOf(file_->path), std::string(tag)}, audit_.onsets.size());
    if (is_new) audit_.onsets.emplace_back();
    Audit::Onset& onset = audit_.onsets[place->second];
    if (is_new || step < onset.step)
      onset = {.run = RunOf(file_->path),
               .tag = std::string(tag),
               .step = step,
               .counts = counts,
               .file = file_->path};
  }

  Audit audit_;
  std::map<std::pair<std::string, std::string>, size_t>
      places_;  // Indexes into the onsets, by folder and tag.
  const SourceFile* file_ = nullptr;
  absl::flat_hash_set<std::string> unchecked_;
};

}  // namespace

absl::StatusOr<Audit> AuditSource(Source& source) {
  SUMMARYD_ASSIGN_OR_RETURN(Listing listing, source.List());
  std::ranges::sort(listing.files, {}, &SourceFile::path);
  Auditor auditor;
  for (const SourceFile& file : listing.files) auditor.Read(source, file);
  Audit audit = std::move(auditor).Finish();
  for (std::string& problem : listing.problems)
    audit.errors.push_back({.file = "", .offset = std::nullopt, .what = std::move(problem)});
  return audit;
}

}  // namespace summaryd
