#include "tests/support/fake_disk.h"

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "runtime/base/status.h"
#include "summaryd/events/event_file_name.h"
#include "summaryd/events/framing.h"

namespace summaryd {

class FakeDisk::FakeFile final : public File {
 public:
  FakeFile(FakeDisk& disk, std::shared_ptr<Node> node) : disk_(disk), node_(std::move(node)) {}

  absl::Status Append(std::string_view bytes) override {
    const MutexLock lock(disk_.mutex_);
    return disk_.Write(*node_, bytes);
  }

  absl::Status Sync() override {
    const MutexLock lock(disk_.mutex_);
    if (std::exchange(disk_.fail_next_sync_, false) || !disk_.powered_) {
      node_->never_saved = true;
      return absl::DataLossError("I/O error");
    }
    if (!node_->never_saved) node_->synced = node_->bytes.size();
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Read(uint64_t offset, size_t size) override {
    const MutexLock lock(disk_.mutex_);
    std::string bytes = node_->bytes.substr(std::min<uint64_t>(offset, node_->bytes.size()), size);
    disk_.bytes_read_ += bytes.size();
    return bytes;
  }

  absl::StatusOr<uint64_t> Size() override {
    const MutexLock lock(disk_.mutex_);
    return node_->bytes.size();
  }

  bool Deleted() override {
    const MutexLock lock(disk_.mutex_);
    return node_->deleted;
  }

 private:
  FakeDisk& disk_;
  std::shared_ptr<Node> node_;
};

class FakeDisk::FakeDirectory final : public Directory {
 public:
  FakeDirectory(FakeDisk& disk, std::string path) : disk_(disk), path_(std::move(path)) {}
  ~FakeDirectory() override {
    const MutexLock lock(disk_.mutex_);
    if (holds_lock_) disk_.locked_.erase(path_);
  }

  absl::StatusOr<std::vector<std::string>> List() override {
    const MutexLock lock(disk_.mutex_);
    std::vector<std::string> names;
    for (const auto& [name, node] : disk_.folders_[path_]) names.push_back(name);
    return names;
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& name, Mode mode) override {
    const MutexLock lock(disk_.mutex_);
    auto& files = disk_.folders_[path_];
    if (files.contains(name) == (mode == Mode::kCreate)) {
      return SystemError("open", name, mode == Mode::kCreate ? EEXIST : ENOENT);
    }
    if (mode == Mode::kCreate) files[name] = std::make_shared<Node>();
    return std::make_unique<FakeFile>(disk_, files[name]);
  }

  absl::Status Replace(const std::string& name, std::string_view contents) override {
    const MutexLock lock(disk_.mutex_);
    auto node = std::make_shared<Node>();
    node->name_synced = true;  // The worst case: the name is saved and the contents are not.
    SUMMARYD_RETURN_IF_ERROR(disk_.Write(*node, contents));
    disk_.folders_[path_][name] = std::move(node);
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    const MutexLock lock(disk_.mutex_);
    if (!disk_.powered_) return absl::DataLossError("I/O error");
    for (const auto& [name, node] : disk_.folders_[path_]) node->name_synced = true;
    return absl::OkStatus();
  }

  absl::StatusOr<bool> TryLock() override {
    const MutexLock lock(disk_.mutex_);
    holds_lock_ = disk_.locked_.insert(path_).second;
    return holds_lock_;
  }

 private:
  FakeDisk& disk_;
  std::string path_;
  bool holds_lock_ = false;
};

absl::StatusOr<std::unique_ptr<Directory>> FakeDisk::Open(const Location& location,
                                                          IfMissing if_missing) {
  const MutexLock lock(mutex_);
  const std::string path = location.path();
  if (if_missing == IfMissing::kFail && !folders_.contains(path))
    return SystemError("open", path, ENOENT);
  folders_[path];
  return std::make_unique<FakeDirectory>(*this, path);
}

absl::Status FakeDisk::Write(Node& node, std::string_view bytes) {
  if (!powered_) return absl::DataLossError("I/O error");
  const size_t fits = std::min<uint64_t>(bytes.size(), free_bytes_.value_or(bytes.size()));
  node.bytes += bytes.substr(0, fits);
  if (free_bytes_) *free_bytes_ -= fits;
  return fits == bytes.size() ? absl::OkStatus() : SystemError("write", "a file", ENOSPC);
}

void FakeDisk::SetFreeBytes(std::optional<uint64_t> bytes) {
  const MutexLock lock(mutex_);
  free_bytes_ = bytes;
}

void FakeDisk::FailNextSync() {
  const MutexLock lock(mutex_);
  fail_next_sync_ = true;
}

void FakeDisk::CutPower() {
  const MutexLock lock(mutex_);
  powered_ = false;
}

void FakeDisk::Reboot(std::mt19937* random) {
  const MutexLock lock(mutex_);
  powered_ = true;
  for (auto& [path, files] : folders_) {
    std::erase_if(files, [](const auto& file) { return !file.second->name_synced; });
    for (const auto& [name, node] : files) {
      const size_t size = node->bytes.size();
      node->bytes.resize(node->synced +
                         (random != nullptr ? (*random)() % (size - node->synced + 1) : 0));
      if (random != nullptr && (*random)() % 2 == 0) node->bytes.resize(size);  // Zeros.
      node->synced = node->bytes.size();
      node->never_saved = false;
    }
  }
}

void FakeDisk::Put(const std::string& path, const std::string& bytes) {
  const MutexLock lock(mutex_);
  const std::filesystem::path parts = path;
  folders_[parts.parent_path()][parts.filename()] =
      std::make_shared<Node>(Node{.bytes = bytes, .synced = bytes.size(), .name_synced = true});
}

void FakeDisk::Remove(const std::string& path) {
  const MutexLock lock(mutex_);
  const std::filesystem::path parts = path;
  folders_[parts.parent_path()].extract(parts.filename()).mapped()->deleted = true;
}

std::map<std::string, std::string> FakeDisk::FilesIn(const std::string& folder) {
  const MutexLock lock(mutex_);
  std::map<std::string, std::string> files;
  for (const auto& [name, node] : folders_[folder]) files[name] = node->bytes;
  return files;
}

uint64_t FakeDisk::bytes_read() {
  const MutexLock lock(mutex_);
  return bytes_read_;
}

std::vector<tb::Event> EventsIn(Disk& disk, const std::string& folder) {
  std::vector<tb::Event> events;
  const auto directory = disk.Open({.root = folder, .relative = ""}, Disk::IfMissing::kFail);
  if (!directory.ok()) return events;
  for (const std::string& name : (*directory)->List().value_or(std::vector<std::string>())) {
    if (!IsEventFile(name)) continue;
    const std::string bytes = (*directory)->ReadFile(name, SIZE_MAX).value();
    std::string_view rest = bytes;
    for (ParsedFrame frame = ParseTfRecord(rest); frame.state == ParsedFrame::State::kWhole;
         frame = ParseTfRecord(rest)) {
      // TensorBoard's loader would die of this.
      if (!events.emplace_back().ParseFromString(std::string(frame.payload))) std::abort();
      rest.remove_prefix(frame.size);
    }
  }
  return events;
}

std::vector<int64_t> StepsIn(Disk& disk, const std::string& folder, const std::string& tag) {
  std::vector<int64_t> steps;
  for (const tb::Event& event : EventsIn(disk, folder)) {
    for (const tb::Summary::Value& value : event.summary().value()) {
      if (value.tag() == tag) steps.push_back(event.step());
    }
  }
  return steps;
}

std::vector<int64_t> FirstSteps(int64_t count) {
  std::vector<int64_t> steps(count);
  std::iota(steps.begin(), steps.end(), 0);
  return steps;
}

}  // namespace summaryd
