// `summaryd attach`.
#include <filesystem>
#include <iostream>

#include "runtime/base/checksum.h"
#include "runtime/base/text.h"
#include "summaryd/cli/daemon.h"
#include "summaryd/config/words.h"
#include "summaryd/follow/follower.h"

namespace summaryd::cli {
namespace {

namespace fs = std::filesystem;

std::string DefaultFolder(const Source& source) {
  const std::string state =
      GetEnv("XDG_STATE_HOME").value_or(GetEnv("HOME").value_or(".") + "/.local/state");
  const std::string name =
      PercentEncode(fs::path(source.name()).filename().string(), "-_.").substr(0, 60);
  return absl::StrFormat("%s/summaryd/%s-%s", state, name,
                         Hex(StableHash(source.name())).substr(0, 8));
}

// If either folder were inside the other, `attach` would write to its source and read its own
// output.
absl::Status CheckApart(const Source& source, const std::string& logdir) {
  std::error_code ignored;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(logdir, ignored), ignored);
  for (fs::path up = resolved;; up = up.parent_path()) {
    if (source.Is(up))
      return Invalid("the logdir %s is inside the source; give a --logdir outside it",
                     Quoted(logdir));
    if (!up.has_relative_path()) break;
  }
  const std::string there =
      source.name().substr(source.host().empty() ? 0 : source.host().size() + 1);
  if (source.Is(there) && there.starts_with((resolved / "").string()))
    return Invalid("the source is inside the logdir %s; give a --logdir beside it", Quoted(logdir));
  return absl::OkStatus();
}

absl::Status Follow(const AttachFlags& flags) {
  Daemon daemon(flags.daemon);
  FollowOptions following;
  following.mirror = !flags.daemon.logdir.empty();
  SUMMARYD_ASSIGN_OR_RETURN(following.alive_for, ParseDuration(flags.alive_for));
  if (flags.daemon.tensorboard && !following.mirror)
    return Invalid("--tensorboard needs a --logdir to mirror the runs to");
  SUMMARYD_ASSIGN_OR_RETURN(
      const std::unique_ptr<Source> source,
      OpenSource(flags.source, {.ssh = flags.ssh,
                                .cancelled = [&] { return daemon.IsToldToStop(); },
                                .skipped = flags.daemon.logdir}));
  SUMMARYD_ASSIGN_OR_RETURN(const Listing listing, source->List());
  const std::string logdir = following.mirror ? flags.daemon.logdir : DefaultFolder(*source);
  SUMMARYD_RETURN_IF_ERROR(CheckApart(*source, logdir));
  SUMMARYD_ASSIGN_OR_RETURN(const DaemonOptions options, daemon.Prepare(logdir));
  SUMMARYD_ASSIGN_OR_RETURN(const Attachment attachment,
                            Attach(options.logdir, source->name(), listing));

  RunRegistry runs(options);
  runs.ResumeDeliveries();
  std::cout << "summaryd: following " << Printable(source->name(), 1000)
            << (following.mirror ? ", mirroring to " : ", keeping incidents in ") << options.logdir
            << '\n'
            << std::flush;
  SUMMARYD_RETURN_IF_ERROR(daemon.StartTensorBoard(runs.context(), ReadsOf(options.logdir)));
  for (Follower follower(*source, runs, following, attachment.start);
       daemon.Wait(runs, follower.Poll());) {
  }
  daemon.Stop(runs);
  return absl::OkStatus();
}

}  // namespace

int AttachTo(const AttachFlags& flags) {
  const absl::Status status = Follow(flags);
  return status.ok() ? 0 : Fail(status);
}

}  // namespace summaryd::cli
