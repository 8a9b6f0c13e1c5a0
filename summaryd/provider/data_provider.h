#pragma once

#include <map>
#include <memory>
#include <string>

#include "summaryd/access/tokens.h"
#include "summaryd/provider/reads.h"
#include "summaryd/provider/run_series.h"
#include "summaryd/tb/data_provider.pb.h"

namespace summaryd {

// Answers TensorBoard's RPCs from the event files at and below a folder. Not thread-safe.
class DataProvider {
 public:
  // A call sees the runs that its token covers, as they were when it arrived or later. Only a long
  // first read can keep it from that.
  struct Call {
    Token token;
    Instant arrived;
  };

  explicit DataProvider(std::string logdir) : logdir_(std::move(logdir)) {}

  // `rpc` is such as "ListRuns". The request and the result are encoded messages.
  absl::StatusOr<std::string> Answer(const std::string& rpc, const std::string& request,
                                     const Call& call);
  // Reads for a second at most.
  ReadProgress ReadOn(const Call& call);

 private:
  using Runs = std::map<std::string, RunSeries*>;  // By TensorBoard's name.

  Runs RunsFor(const Call& call);
  void Update(const Runs& runs, Duration patience, const Call& call);
  absl::StatusOr<std::string> AnswerAboutSeries(tb::SummaryMetadata::DataClass data_class,
                                                bool reads, const tb::data::SeriesRequest& request,
                                                const Call& call);
  std::string ReadStored(const RunSeries& run, const Series& series, size_t points,
                         size_t most_bytes);
  absl::StatusOr<std::string> ReadBlob(const std::string& key, const Call& call);

  std::string logdir_;
  std::unique_ptr<Source> source_;
  Instant listed_;
  std::map<std::string, RunSeries> runs_;  // By folder.
};

}  // namespace summaryd
