#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "summaryd/v1/incidents.pb.h"

namespace summaryd {

// Whether the caller may see a folder, which is relative to the logdir.
using Covers = absl::FunctionRef<bool(const std::string& folder)>;
inline bool CoversAll(const std::string& /*folder*/) { return true; }

// The incidents at and below a folder. It reads a journal again only if that has changed. Not
// thread-safe.
class LogdirJournals {
 public:
  explicit LogdirJournals(std::string logdir) : logdir_(std::move(logdir)) {}

  v1::ListIncidentsResponse List(uint64_t known_version, Covers covers);
  // The story of the incident whose id starts with `id`. NotFound if there is none.
  absl::StatusOr<std::string> Explain(const std::string& id, Covers covers);

 private:
  struct Folder {
    uint64_t size = 0;
    std::vector<v1::Incident> incidents;
    std::vector<std::string> problems;
  };

  std::string logdir_;
  std::map<std::string, Folder> folders_;
};

}  // namespace summaryd
