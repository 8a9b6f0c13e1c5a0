// A folder of anyone's event files, here or on another host. Nothing here writes to it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "summaryd/events/event_reader.h"

namespace summaryd {

struct SourceFile {
  std::string path;  // Below the source, with no "." or ".." in it.
  uint64_t size = 0;
  double modified_unix_seconds = 0;
  uint64_t inode = 0;  // 0 where the file system has none.
};

struct Listing {
  std::vector<SourceFile> files;      // In no order.
  double now_unix_seconds = 0;        // On the source's host.
  std::vector<std::string> problems;  // Folders that could not be listed.
};

// Unavailable means that the link is down, and the next call tries to bring it up. Not thread-safe.
class Source {
 public:
  virtual ~Source() = default;

  virtual absl::StatusOr<Listing> List() = 0;
  // Fewer than `size` bytes means that the file ends there.
  virtual absl::StatusOr<std::string> Read(const std::string& path, uint64_t offset,
                                           size_t size) = 0;

  // Whether the folder at that path on this host is the source itself. Needs a List() first.
  virtual bool Is(const std::string& local_path) const = 0;
  // The same however the folder was spelled. Needs a List() first.
  virtual std::string name() const = 0;
  // Empty for the local host.
  virtual std::string host() const = 0;
};

// Each folder's files, in the order of their names. Empty if the source cannot be listed.
using FilesByFolder = std::map<std::string, std::vector<SourceFile>>;
FilesByFolder ListByFolder(Source& source);

// Passes on the file's events from the scanner's offset to the file's listed size.
absl::Status ReadEvents(Source& source, const SourceFile& file, FrameScanner& scanner,
                        EventsOfFrames::OnEvent on_event,
                        FrameScanner::OnDamage on_damage = FrameScanner::IgnoreDamage);

// Whether the file is something other than an event file, such as a CSV export. An event file whose
// start is damaged has a record within its first MiB.
absl::StatusOr<bool> IsOtherKindOfFile(Source& source, const SourceFile& file);

struct SourceOptions {
  std::string ssh = "ssh";  // A shell command.
  // Once it holds, waits end with Cancelled.
  std::function<bool()> cancelled = [] { return false; };
  // A folder of this host that is not listed, though a symlink may lead there.
  std::string skipped;
};

// Takes a folder, or [user@]host:folder. As with scp, a slash before any colon makes it a folder,
// and so does a folder of that name.
absl::StatusOr<std::unique_ptr<Source>> OpenSource(const std::string& spec, SourceOptions options);

// Whether TensorBoard would read the file. rsync's hidden temporary copies are left out.
bool IsSourceFile(std::string_view path);

// Keeps one path to a file that symlinks give several, such as `latest`: the real one if it is
// there.
void DropAliases(std::vector<SourceFile>& files,
                 const std::function<bool(const std::string& path)>& is_real);

// The folder of a path below the source, which may be empty.
std::string FolderOf(const std::string& path);
// That folder as a valid name for a run; "." for the source itself, as in TensorBoard.
std::string RunOf(const std::string& path);

}  // namespace summaryd
