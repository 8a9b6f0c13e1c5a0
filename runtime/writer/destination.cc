#include "runtime/writer/destination.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <filesystem>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "runtime/base/checksum.h"
#include "runtime/base/clock.h"
#include "runtime/base/credentials.h"
#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/spool/root.h"
#include "runtime/writer/identity.h"

namespace summaryd {
namespace {

namespace fs = std::filesystem;

std::string OrEnv(const std::string& value, const char* name) {
  return value.empty() ? GetEnv(name).value_or("") : value;
}

// Returns the name that PyTorch's writer would choose.
std::string DefaultLogDir(const std::string& comment) {
  return "runs/" + absl::FormatTime("%b%d_%H-%M-%S", absl::Now(), absl::LocalTimeZone()) + "_" +
         HostName() + comment;
}

fs::path WithoutTrailingSlash(const fs::path& path) {
  return path.has_filename() ? path : path.parent_path();
}

// `user` is empty for this process's own.
std::optional<std::string> HomeOf(const std::string& user) {
  if (user.empty() && GetEnv("HOME")) return GetEnv("HOME");
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  getpwnam_r((user.empty() ? UserName(geteuid()) : user).c_str(), &entry, buffer.data(),
             buffer.size(), &found);
  return found != nullptr ? std::optional<std::string>(found->pw_dir) : std::nullopt;
}

absl::StatusOr<Duration> ExitWaitFromEnvironment() {
  const std::optional<std::string> text = GetEnv("SUMMARYD_EXIT_WAIT");
  if (!text) return Duration::max();
  absl::Duration wait;
  if (!(absl::ParseDuration(*text, &wait) || absl::ParseDuration(*text + "s", &wait)) ||
      wait < absl::ZeroDuration()) {
    return Invalid("SUMMARYD_EXIT_WAIT is %s, not a number of seconds or a duration such as 5m",
                   Quoted(*text));
  }
  return absl::ToChronoNanoseconds(wait);
}

std::string AddressIn(const std::string& credentials_path) {
  const absl::StatusOr<Credentials> credentials = ReadCredentials(credentials_path);
  if (credentials.ok()) return credentials->address;
  Tell(absl::StrFormat("warning: %s. With no address, summaries go to the log_dir on this host",
                       credentials.status().message()));
  return "";
}

}  // namespace

absl::StatusOr<std::string> LocalPath(const std::string& log_dir) {
  std::string path = log_dir;
  for (const char* prefix : {"file://localhost/", "file:///", "file:/"}) {
    if (!absl::StartsWithIgnoreCase(log_dir, prefix)) continue;
    // What is left starts with a slash only in "file://runs", which fsspec takes as relative.
    path = PercentDecode(log_dir.substr(std::string_view(prefix).size()));
    path = path.starts_with('/') ? path.substr(1) : absl::StrCat("/", path);
    break;
  }
  if (path.find("://") != std::string::npos || path.find('\0') != std::string::npos)
    return Invalid("log_dir %s is not a path on this machine", Quoted(log_dir));
  if (!path.starts_with('~')) return path;
  // As in a shell, the name stays as it is if there is no such user.
  const std::string first = path.substr(0, path.find('/'));
  return HomeOf(first.substr(1)).value_or(first) + path.substr(first.size());
}

std::string DeriveRunName(const std::string& log_dir, const std::string& working_dir) {
  const fs::path path = WithoutTrailingSlash(fs::path(log_dir).lexically_normal());
  fs::path relative = path.lexically_relative(working_dir);
  if (relative.empty() || relative == "." || *relative.begin() == ".." ||
      relative.string().size() > kMaxRunNameBytes / 3) {
    relative = path.parent_path().filename() / path.filename();
  }
  fs::path name;
  for (const fs::path& part : relative) name /= RepairRunNamePart(part.string());
  return name.empty() ? "root" : name.string();
}

absl::StatusOr<Destination> ResolveDestination(const WriterOptions& options) {
  Destination destination;
  destination.program = options.program;
  SUMMARYD_ASSIGN_OR_RETURN(
      destination.log_dir,
      LocalPath(options.log_dir.empty() ? DefaultLogDir(options.comment) : options.log_dir));
  SUMMARYD_ASSIGN_OR_RETURN(destination.spool_cap_bytes, spool::CapFromEnvironment());
  SUMMARYD_ASSIGN_OR_RETURN(destination.exit_wait, ExitWaitFromEnvironment());
  std::error_code error;
  const fs::path working_dir = fs::current_path(error);
  if (error && fs::path(destination.log_dir).is_relative()) {
    return Invalid("log_dir %s is relative, and the working directory is gone",
                   Quoted(destination.log_dir));
  }

  StreamHeader& header = destination.header;
  const fs::path log_dir = working_dir / destination.log_dir;
  // Resolve symlinks, so that two spellings of one folder count as the same owner of the run's
  // name.
  const fs::path resolved = fs::weakly_canonical(log_dir, error);
  header.log_dir = WithoutTrailingSlash(error ? log_dir.lexically_normal() : resolved).string();
  const std::string run = OrEnv(options.run, "SUMMARYD_RUN");
  header.explicit_run = !run.empty();
  SUMMARYD_ASSIGN_OR_RETURN(
      const RunName name, RunName::Parse(run.empty() ? DeriveRunName(log_dir, working_dir) : run));
  header.run = name.path();

  if (options.rank < 0 && options.rank.has_value()) return Invalid("rank must not be negative");
  if (options.rank > std::numeric_limits<int32_t>::max()) return Invalid("rank is too large");
  std::optional<int64_t> rank = options.rank;
  if (!rank) rank = RankFromEnvironment();
  // A launcher such as torchrun sets RANK for a job of one process too.
  header.has_ranks = rank > 0 || (rank == 0 && GetEnv("WORLD_SIZE") != "1");
  destination.is_rank = rank.has_value();
  header.rank = static_cast<uint32_t>(rank.value_or(0));

  header.address = OrEnv(options.address, "SUMMARYD_ADDRESS");
  const std::string credentials = CredentialsFromEnvironment();
  if (header.address.empty() && !credentials.empty()) header.address = AddressIn(credentials);
  if (const auto config = GetEnv("SUMMARYD_CONFIG"))
    header.config = (working_dir / *config).string().substr(0, PATH_MAX);
  header.webhook = RepairUtf8(OrEnv("", "SUMMARYD_WEBHOOK"));
  if (!header.webhook.empty() && !absl::StartsWithIgnoreCase(header.webhook, "http://") &&
      !absl::StartsWithIgnoreCase(header.webhook, "https://")) {
    return Invalid("SUMMARYD_WEBHOOK is not an http:// or https:// URL");
  }
  if (!header.address.empty()) {
    SUMMARYD_RETURN_IF_ERROR(CheckAddress(header.address));
    header.address = AbsoluteAddress(header.address);
    header.credentials = credentials;
  }
  if (!options.subrun.empty()) {
    SUMMARYD_ASSIGN_OR_RETURN(const RunName subrun, RunName::Parse(options.subrun));
    header.subrun = subrun.path();
  }
  SUMMARYD_RETURN_IF_ERROR(CheckFilenameSuffix(options.filename_suffix));
  header.filename_suffix = options.filename_suffix;
  header.attempt_id = RandomId();
  header.started_unix_seconds = UnixSeconds();
  header.user = UserName(geteuid());
  header.host = HostName();
  header.scheduler_job = SchedulerJobFromEnvironment();
  header.scheduler_restarts = SchedulerRestartsFromEnvironment();
  return destination;
}

}  // namespace summaryd
