#include "summaryd/follow/source.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/clock.h"
#include "runtime/base/limits.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/events/event_file_name.h"
#include "summaryd/follow/ssh_source.h"

namespace summaryd {
namespace {

namespace fs = std::filesystem;

class LocalSource final : public Source {
 public:
  LocalSource(std::string root, std::string skipped)
      : root_(std::move(root)), skipped_(std::move(skipped)) {}

  absl::StatusOr<Listing> List() override {
    Listing listing;
    std::vector<Identity> barred;
    for (const std::string& path : {root_, skipped_}) {
      if (struct stat info{}; stat(path.c_str(), &info) == 0)
        barred.emplace_back(info.st_dev, info.st_ino);
    }
    SUMMARYD_RETURN_IF_ERROR(Walk("", barred, listing));
    DropAliases(listing.files, [&](const std::string& path) {
      std::error_code ignored;
      return fs::canonical(fs::path(root_) / path, ignored) == fs::path(root_) / path;
    });
    listing.now_unix_seconds = UnixSeconds();
    return listing;
  }

  absl::StatusOr<std::string> Read(const std::string& path, uint64_t offset, size_t size) override {
    const std::string full = root_ + "/" + path;
    const Fd file(open(full.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file.valid()) return Failure(full);
    std::string bytes(size, '\0');
    size_t filled = 0;
    for (ssize_t count = 1; count > 0 && filled < size; filled += count) {
      count = pread(file.get(), &bytes[filled], size - filled, static_cast<off_t>(offset + filled));
      if (count < 0) return Failure(full);
    }
    bytes.resize(filled);
    return bytes;
  }

  bool Is(const std::string& local_path) const override {
    std::error_code ignored;
    return fs::equivalent(root_, local_path, ignored);
  }
  std::string name() const override { return root_; }
  std::string host() const override { return ""; }

 private:
  using Identity = std::pair<dev_t, ino_t>;

  // An error of one file. It is never Unavailable, which means that the whole source is down.
  static absl::Status Failure(const std::string& path) {
    return absl::FailedPreconditionError(SystemError("read", Printable(path, 600)).message());
  }

  // Follows symlinks, as TensorBoard does, but into none of `barred`: those are the folders above.
  absl::Status Walk(const std::string& prefix, std::vector<Identity>& barred, Listing& listing) {
    SUMMARYD_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                              ListDirectory(root_ + "/" + prefix));
    for (const std::string& name : names) {
      const std::string path = prefix + name;
      struct stat info{};
      if (stat(absl::StrCat(root_, "/", path).c_str(), &info) != 0) continue;
      if (S_ISREG(info.st_mode) && IsSourceFile(path)) {
        listing.files.push_back(
            {.path = path,
             .size = static_cast<uint64_t>(info.st_size),
             .modified_unix_seconds = static_cast<double>(info.st_mtim.tv_sec) +
                                      (static_cast<double>(info.st_mtim.tv_nsec) * 1e-9),
             .inode = info.st_ino});
      }
      const Identity identity(info.st_dev, info.st_ino);
      if (!S_ISDIR(info.st_mode) || std::ranges::count(barred, identity) > 0) continue;
      barred.push_back(identity);
      const absl::Status status = Walk(path + "/", barred, listing);
      barred.pop_back();
      if (!status.ok() && !absl::IsNotFound(status) && name != "lost+found")
        listing.problems.push_back(MessageOf(status));
    }
    return absl::OkStatus();
  }

  std::string root_;
  std::string skipped_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Source>> OpenSource(const std::string& spec, SourceOptions options) {
  if (spec.empty()) return Invalid("the source is empty");
  std::error_code error;
  if (!fs::exists(spec, error) && spec.find("://") != std::string::npos)
    return Invalid("the source %s is a URL; give a folder, or [user@]host:folder", Quoted(spec));
  const size_t bracket = spec.find("]:");
  const size_t colon = bracket < spec.find('/') ? bracket + 1 : spec.find(':');
  if (colon > 0 && colon < spec.find('/') && !fs::exists(spec, error)) {
    std::string host = spec.substr(0, colon);
    std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
    if (host.starts_with('-')) return Invalid("%s is neither a folder nor a host", Quoted(host));
    return NewSshSource(host, spec.substr(colon + 1), std::move(options));
  }
  const fs::path root = fs::canonical(spec, error);
  if (error) return SystemError("open", Printable(spec, 600), error.value());
  if (!fs::is_directory(root, error))
    return Invalid("%s is no folder; give the one that holds the event files", Quoted(spec));
  return std::make_unique<LocalSource>(root, std::move(options.skipped));
}

bool IsSourceFile(std::string_view path) {
  const std::vector<std::string> parts = absl::StrSplit(std::string(path), '/');
  const auto is_odd = [](const std::string& part) {
    return part.empty() || part == "." || part == ".." || part == ".~tmp~" ||
           part == ".rsync-partial";
  };
  return std::ranges::none_of(parts, is_odd) && IsEventFile(parts.back()) &&
         !parts.back().starts_with('.');
}

void DropAliases(std::vector<SourceFile>& files,
                 const std::function<bool(const std::string& path)>& is_real) {
  // With the name, since another device may have the same inode.
  std::map<std::pair<uint64_t, std::string>, std::set<std::string>> paths;
  for (const SourceFile& file : files) {
    if (file.inode != 0) paths[{file.inode, fs::path(file.path).filename()}].insert(file.path);
  }
  std::set<std::string> aliases;
  for (auto& [identity, same] : paths) {
    if (same.size() == 1) continue;
    if (std::erase_if(same, is_real) == 0) same.erase(same.begin());
    aliases.merge(same);
  }
  std::erase_if(files, [&](const SourceFile& file) { return aliases.contains(file.path); });
}

std::string FolderOf(const std::string& path) { return fs::path(path).parent_path(); }

std::string RunOf(const std::string& path) {
  std::vector<std::string> parts = absl::StrSplit(FolderOf(path), '/', absl::SkipEmpty());
  for (std::string& part : parts) part = RepairRunNamePart(part);
  return parts.empty() ? "." : absl::StrJoin(parts, "/");
}

FilesByFolder ListByFolder(Source& source) {
  Listing listing = source.List().value_or(Listing());
  std::ranges::sort(listing.files, {}, &SourceFile::path);
  FilesByFolder folders;
  for (SourceFile& file : listing.files) folders[FolderOf(file.path)].push_back(std::move(file));
  return folders;
}

absl::Status ReadEvents(Source& source, const SourceFile& file, FrameScanner& scanner,
                        EventsOfFrames::OnEvent on_event, FrameScanner::OnDamage on_damage) {
  return scanner.ScanFile(
      [&](uint64_t offset, size_t size) { return source.Read(file.path, offset, size); }, file.size,
      EventsOfFrames(on_event, on_damage), on_damage);
}

absl::StatusOr<bool> IsOtherKindOfFile(Source& source, const SourceFile& file) {
  SUMMARYD_ASSIGN_OR_RETURN(const std::string header, source.Read(file.path, 0, kFrameHeaderBytes));
  // The high bytes of a record's length are zero, and so is a block that was never written.
  if (header.size() < kFrameHeaderBytes || header.compare(4, 4, std::string(4, '\0')) == 0)
    return false;
  SUMMARYD_ASSIGN_OR_RETURN(const std::string start,
                            source.Read(file.path, 0, std::min<uint64_t>(file.size, kMiB)));
  return FindNextFrame(start) == start.size();
}

}  // namespace summaryd
