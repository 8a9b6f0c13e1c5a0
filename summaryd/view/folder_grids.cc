#include "summaryd/view/folder_grids.h"

#include <array>
#include <cmath>
#include <limits>

#include "summaryd/events/records.h"

namespace summaryd {
namespace {

constexpr size_t kMaxSkippedRanges = 10'000;
constexpr std::array kKinds = {"outputs", "flows", "gradients", "weights", "state", "logged"};
// By Watched.Subject.
constexpr std::array<const char*, v1::Watched::Subject_ARRAYSIZE> kKindOfSubject = {
    "outputs", "outputs",   "outputs", "weights", "outputs",
    "flows",   "gradients", "weights", "state"};

float ValueOf(const Counts& counts, double value) {
  if (counts.nan > 0) return NAN;
  if (counts.nonfinite() > 0) return counts.pos_inf > 0 ? INFINITY : -INFINITY;
  return static_cast<float>(std::min<double>(std::abs(value), std::numeric_limits<float>::max()));
}

// A watch lists a module before its children, and its inputs last. This adds the rows in about the
// order in which they run.
void AddRowsInOrder(const v1::Magnitudes& magnitudes, Grid& outputs) {
  for (const v1::Magnitudes::Place& place : magnitudes.places()) {
    if (place.subject() == v1::Watched::SUBJECT_INPUT) outputs.Row(place.name());
  }
  std::vector<std::string> parents;
  const auto leave_all_but_those_of = [&](const std::string& name) {
    for (; !parents.empty() && !name.starts_with(parents.back() + "."); parents.pop_back())
      outputs.Row(parents.back());
  };
  for (const v1::Magnitudes::Place& place : magnitudes.places()) {
    if (place.subject() != v1::Watched::SUBJECT_OUTPUT) continue;
    leave_all_but_those_of(place.name());
    parents.push_back(place.name());
  }
  leave_all_but_those_of("");
}

}  // namespace

void FolderGrids::Update(Source& source, const std::vector<SourceFile>& files) {
  const auto is_stale = [&](const auto& entry) {
    const auto file = std::ranges::find(files, entry.first, &SourceFile::path);
    return file == files.end() || file->size < entry.second.offset();
  };
  if (std::ranges::any_of(scanners_, is_stale)) *this = {};
  // What cannot be read is for `summaryd check` to report.
  for (const SourceFile& file : files) {
    ReadEvents(source, file, scanners_[file.path], [&](const Event& event, uint64_t, uint64_t) {
      Observe(event);
    }).IgnoreError();
  }
}

void FolderGrids::Observe(const Event& event) {
  Grid& logged = grids_["logged"];
  for (const EventValue& value : event.values) {
    if (value.is_tensor()) {
      bool& unchecked = unchecked_[absl::string_view(value.tag.data(), value.tag.size())];
      if (value.plugin) unchecked = !IsCheckedPlugin(*value.plugin);
      if (unchecked) continue;
    }
    if (value.tag == "watch/skipped") NoteSkips(event.step, value.reading.value);
    // Leave out a watch's histograms and norms, since its own rows show more.
    if (value.reading.counts.size > 0 && !value.tag.starts_with("watch."))
      logged.Put(logged.Row(value.tag), event.step,
                 ValueOf(value.reading.counts, value.reading.value));
  }
  if (event.fact.empty()) return;
  if (v1::Record fact; fact.ParseFromString(std::string(event.fact))) Observe(fact);
}

void FolderGrids::Observe(const v1::Record& fact) {
  // Our histograms hold only what is finite, and a tap stores no value.
  if (const v1::Finding& finding = fact.finding();
      finding.has_counts() && !finding.has_watched() && finding.harm() != v1::Finding::HARM_NONE) {
    Grid& logged = grids_["logged"];
    const size_t row = logged.Row(fact.tag());
    for (const v1::Sample& sample : finding.recent())
      logged.Put(row, sample.step(), ValueOf({}, sample.value()));
    logged.Put(row, fact.step(), ValueOf(FromProto(finding.counts()), 0));
  }
  if (!fact.has_magnitudes()) return;
  const v1::Magnitudes& magnitudes = fact.magnitudes();
  std::vector<Place>& places = places_[magnitudes.watch_id()];
  if (!magnitudes.places().empty()) places.clear();
  AddRowsInOrder(magnitudes, grids_["outputs"]);
  for (const v1::Magnitudes::Place& place : magnitudes.places()) {
    const bool shown = v1::Watched::Subject_IsValid(place.subject()) &&
                       place.subject() != v1::Watched::SUBJECT_INNER;
    Grid* grid = shown ? &grids_[kKindOfSubject[place.subject()]] : nullptr;
    places.push_back({.grid = grid, .row = shown ? grid->Row(place.name()) : 0});
  }
  for (size_t i = 0; i < places.size() && std::cmp_less(i, magnitudes.values_size()); ++i) {
    if (places[i].grid != nullptr)
      places[i].grid->Put(places[i].row, fact.step(), magnitudes.values(static_cast<int>(i)));
  }
}

void FolderGrids::NoteSkips(int64_t step, double count) {
  if (!(std::exchange(skip_count_, count) < count)) return;
  if (!skipped_.empty() && skipped_.back().second < step && skipped_.back().second + 1 == step) {
    skipped_.back().second = step;
  } else if (skipped_.size() < kMaxSkippedRanges) {
    skipped_.emplace_back(step, step);
  }
}

Json FolderGrids::View(const std::string& kind, size_t most, std::optional<int64_t> around) const {
  std::vector<std::string> kinds;
  for (const char* name : kKinds) {
    if (const auto grid = grids_.find(name); grid != grids_.end() && !grid->second.empty())
      kinds.emplace_back(name);
  }
  if (kinds.empty()) return {{"kinds", kinds}};
  const std::string& chosen = std::ranges::count(kinds, kind) > 0 ? kind : kinds.front();
  Json view = grids_.at(chosen).View(most, around);
  view["kind"] = chosen;
  view["kinds"] = kinds;
  view["skipped"] = skipped_;
  return view;
}

}  // namespace summaryd
