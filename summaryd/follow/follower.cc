#include "summaryd/follow/follower.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

bool IsLinkFailure(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status);
}

double Mib(uint64_t bytes) { return static_cast<double>(bytes) / kMiB; }

}  // namespace

Follower::Follower(Source& source, RunRegistry& runs, const FollowOptions& options,
                   v1::AttachStart start)
    : source_(&source), runs_(&runs), options_(options), start_(std::move(start)) {
  options_.attached_unix_seconds = start_.unix_seconds();
  // Start from the saved positions, since a file that was deleted meanwhile would never be listed.
  for (const std::string& path : PathsOfLiveFiles(runs.context().options.logdir, source.name()))
    entries_[path].listed = Now();
}

Follower::~Follower() {
  for (auto& [path, entry] : entries_) {
    // After a failure, the file is only read again.
    if (entry.file) entry.file->Save().IgnoreError();
  }
}

Duration Follower::Poll() {
  const Instant started = Now();
  const absl::StatusOr<Listing> listing = source_->List();
  const Duration listing_time = Now() - started;
  // A folder that is gone may come back, and meanwhile holds no files.
  const bool gone = absl::IsNotFound(listing.status());
  if (gone) WarnOnce(MessageOf(listing.status()));
  const absl::Status status =
      listing.ok() || gone ? Read(listing.value_or(Listing())) : listing.status();
  if (absl::IsCancelled(status)) return {};
  if (!status.ok()) {
    if (backoff_ == Duration()) spdlog::warn("{}; trying again", MessageOf(status));
    for (auto& [path, entry] : entries_) {
      if (entry.file) entry.file->Lose();
    }
    return backoff_ = std::clamp<Duration>(2 * backoff_, 500ms, 10s);
  }
  if (std::exchange(backoff_, {}) != Duration()) spdlog::info("the source is back");
  const uint64_t backlog_before = backlog_;
  if (listing.ok()) ShowProgress(*listing);
  // List a large tree less often, to limit the load on its file server.
  const Duration least = source_->host().empty() ? 200ms : 1000ms;
  return backlog_ > 0 && backlog_ != backlog_before
             ? 0ms
             : std::clamp<Duration>(4 * listing_time, least, 30s);
}

absl::Status Follower::Read(const Listing& listing) {
  for (const std::string& problem : listing.problems) WarnOnce(problem);
  const Instant now = Now();
  std::map<std::string, Folder> by_name;
  for (const SourceFile& file : listing.files) {
    by_name[FolderOf(file.path)].push_back(&file);
    entries_[file.path].listed = now;
  }
  // The runs that are alive go first.
  std::multimap<double, Folder, std::greater<>> folders;
  for (auto& [name, folder] : by_name) {
    std::ranges::sort(folder, {}, &SourceFile::path);
    folders.emplace(
        std::ranges::max(folder, {}, &SourceFile::modified_unix_seconds)->modified_unix_seconds,
        std::move(folder));
  }
  size_t backlogs = 0;
  for (const auto& [modified, folder] : folders) {
    const bool is_long = std::ranges::any_of(
        folder, [&](const SourceFile* file) { return BacklogOf(*file) > 64 * kKiB; });
    if (is_long && backlogs > 0 && Now() > now + 1s) continue;
    backlogs += is_long ? 1 : 0;
    SUMMARYD_RETURN_IF_ERROR(ReadFolder(folder, modified, listing.now_unix_seconds));
  }
  EndVanished(now);
  return absl::OkStatus();
}

void Follower::EndVanished(Instant now) {
  // rsync takes a file away for a moment.
  const auto is_gone = [&](const auto& entry) { return now >= entry.second.listed + 10s; };
  for (auto& named : entries_) {
    if (!is_gone(named)) continue;
    auto& [path, entry] = named;
    if (!entry.file) entry.file = Open(path, /*lookout=*/false).value_or(nullptr);
    if (entry.file) entry.file->End().IgnoreError();  // The sink has reported it.
  }
  std::erase_if(entries_, is_gone);
}

// Rewinds all files of the run together, since reading the first one creates the mirror again.
void Follower::RewindIfMirrorIsGone(const Folder& folder) {
  const auto is_idle = [&](const SourceFile* file) {
    return entries_[file->path].file && BacklogOf(*file) == 0;
  };
  if (!options_.mirror || std::ranges::all_of(folder, is_idle)) return;
  Disk& disk = *runs_->context().options.disk;
  const Location run = LocationOf(runs_->context().options.logdir, folder.front()->path);
  if (!LacksMirror(disk, run)) return;
  bool had_one = false;
  for (const SourceFile* file : folder) {
    const absl::StatusOr<bool> rewound = RewindPosition(disk, run, source_->name(), file->path);
    if (!rewound.ok()) WarnOnce(MessageOf(rewound.status()));
    const auto& followed = entries_[file->path].file;
    had_one |= rewound.value_or(false) || (followed && followed->has_begun());
  }
  if (!had_one) return;
  spdlog::warn("the mirror of run {} was deleted, and is made anew",
               Quoted(RunOf(folder.front()->path)));
  for (const SourceFile* file : folder) {
    entries_[file->path].file.reset();
    entries_[file->path].retry_at = {};
  }
}

// In the order of their names, since old steps that came later would erase new ones in TensorBoard.
absl::Status Follower::ReadFolder(const Folder& folder, double modified_unix_seconds,
                                  double now_unix_seconds) {
  RewindIfMirrorIsGone(folder);
  for (const SourceFile* file : folder) {
    if (const auto& followed = entries_[file->path].file)
      followed->set_outlived_seconds(modified_unix_seconds - file->modified_unix_seconds);
    SUMMARYD_RETURN_IF_ERROR(LookAhead(*file, now_unix_seconds));
  }
  for (const SourceFile* file : folder) {
    const Instant until = Now() + 250ms;
    uint64_t before = 0;
    do {
      before = BacklogOf(*file);
      SUMMARYD_RETURN_IF_ERROR(Advance(*file, now_unix_seconds));
    } while (BacklogOf(*file) > 0 && BacklogOf(*file) < before && Now() < until);
    if (BacklogOf(*file) > 0) break;
  }
  return absl::OkStatus();
}

absl::Status Follower::Advance(const SourceFile& file, double now_unix_seconds) {
  Entry& entry = entries_[file.path];
  if (Now() < entry.retry_at) return absl::OkStatus();
  absl::Status status;
  if (!entry.file) {
    auto opened = Open(file.path, /*lookout=*/false);
    status = opened.status();
    if (opened.ok()) entry.file = *std::move(opened);
  }
  if (entry.file) status = entry.file->Advance(file, now_unix_seconds);
  if (status.ok() || (entry.file && IsLinkFailure(status))) return status;
  WarnOnce(MessageOf(status) + "; trying again");
  entry.file.reset();
  entry.retry_at = Now() + (source_->host().empty() ? 2s : 20s);
  if (!entry.lookout) entry.lookout = Open(file.path, /*lookout=*/true).value_or(nullptr);
  return absl::OkStatus();
}

// Looks for non-finite values without storing anything, so that a full disk delays no alert.
absl::Status Follower::LookAhead(const SourceFile& file, double now_unix_seconds) {
  Entry& entry = entries_[file.path];
  if (entry.file && entry.file->Backlog(file) == 0) entry.lookout.reset();
  if (!entry.lookout) return absl::OkStatus();
  const Instant until = Now() + 250ms;
  absl::Status status;
  uint64_t before = 0;
  do {
    before = entry.lookout->Backlog(file);
    status = entry.lookout->Advance(file, now_unix_seconds);
  } while (status.ok() && entry.lookout->Backlog(file) < before && Now() < until);
  if (status.ok() || IsLinkFailure(status)) return status;
  entry.lookout.reset();
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<FollowedFile>> Follower::Open(const std::string& path,
                                                             bool lookout) const {
  FollowOptions options = options_;
  options.lookout = lookout;
  const auto past = start_.sizes().find(StableHash(path));
  return FollowedFile::Open(*source_, *runs_, options, path,
                            past == start_.sizes().end() ? 0 : past->second);
}

uint64_t Follower::BacklogOf(const SourceFile& file) const {
  const Entry& entry = entries_.at(file.path);
  if (entry.file) return entry.file->Backlog(file);
  return Now() < entry.retry_at ? 0 : file.size;
}

void Follower::ShowProgress(const Listing& listing) {
  backlog_ = 0;
  std::set<std::string> runs;
  for (const SourceFile& file : listing.files) {
    backlog_ += BacklogOf(file);
    runs.insert(FolderOf(file.path));
  }
  if (largest_backlog_ == 0 && is_behind_) {
    for (const SourceFile& file : listing.files) largest_backlog_ += file.size;
  }
  largest_backlog_ = std::max(largest_backlog_, backlog_);
  if (backlog_ == 0) {
    if (std::exchange(is_behind_, false)) {
      spdlog::info("caught up with {} in {}; following", Plural(listing.files.size(), "event file"),
                   Plural(runs.size(), "run"));
    }
    largest_backlog_ = 0;
    progress_shown_ = Now();
  } else if (Now() > progress_shown_ + (is_behind_ ? 1s : 5s)) {
    spdlog::info("catching up: {:.0f} of {:.0f} MiB", Mib(largest_backlog_ - backlog_),
                 Mib(largest_backlog_));
    is_behind_ = true;
    progress_shown_ = Now();
  }
}

void Follower::WarnOnce(const std::string& text) {
  if (warnings_.size() < 1000 && warnings_.insert(text).second)
    spdlog::warn("{}", Printable(text, 1000));
}

}  // namespace summaryd
