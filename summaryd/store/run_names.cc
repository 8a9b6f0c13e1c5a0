#include "summaryd/store/run_names.h"

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"

namespace summaryd {
namespace {

constexpr const char* kOwnerFile = ".summaryd-owner";
constexpr size_t kMaxUnsavedClaims = 10'000;

}  // namespace

Location RunNames::Resolve(const RunName& name, const v1::StreamHeader& header) {
  Location location = {.root = logdir_, .relative = name.path()};
  if (header.log_dir().empty()) return location;  // Write's clients claim nothing.
  const std::string owner = header.user() + "\n" + header.log_dir() + "\n";

  const auto directory = disk_->Open(location, Disk::IfMissing::kCreate);
  std::string holder =
      directory.ok() ? (*directory)->ReadFile(kOwnerFile, 64 * kKiB).value_or("") : "";
  if (!holder.ends_with('\n')) {
    {
      const MutexLock lock(mutex_);
      if (unsaved_.size() >= kMaxUnsavedClaims) unsaved_.clear();
      holder = unsaved_.try_emplace(name.path(), owner).first->second;
    }
    if (directory.ok() && (*directory)->Replace(kOwnerFile, holder).ok()) {
      // If a power cut lost the claim, its streams could return to another folder.
      const auto file = (*directory)->Open(kOwnerFile, Directory::Mode::kRead);
      if (file.ok()) (*file)->Sync().IgnoreError();
      const MutexLock lock(mutex_);
      unsaved_.erase(name.path());
    }
  }
  if (holder != owner && !header.explicit_run()) {
    location.relative += "_" + Hex(StableHash(owner)).substr(0, 8);
  }
  return location;
}

}  // namespace summaryd
