#include "summaryd/provider/data_provider.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/provider/values.h"

namespace summaryd {
namespace {

using SummaryMetadata = tb::SummaryMetadata;

// After this long, a call gets what has been read so far.
constexpr Duration kPatience = std::chrono::seconds(5);
constexpr int64_t kMaxPoints = 100'000;
constexpr size_t kMaxReplyBytes = 200 * kMiB;

// A blob's key is these numbers in hex. It names a file only among those that its caller may read,
// and has the event's time, since a browser keeps what it once got for a key.
enum KeyPart : uint8_t { kPathHash, kOffset, kTime, kValueIndex, kBlobIndex, kKeyParts };
using KeyParts = std::array<uint64_t, kKeyParts>;

std::string KeyOf(const KeyParts& parts) {
  return absl::StrJoin(
      parts, ".", [](std::string* out, uint64_t part) { absl::StrAppend(out, absl::Hex(part)); });
}

std::optional<KeyParts> PartsOf(const std::string& key) {
  const std::vector<std::string> words = absl::StrSplit(key, absl::MaxSplits('.', kKeyParts));
  KeyParts parts{};
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto part = words.size() == parts.size() ? ParseUnsigned(words[i], 16) : std::nullopt;
    if (!part) return std::nullopt;
    parts[i] = *part;
  }
  return parts;
}

class NameFilter {
 public:
  NameFilter(bool is_set, const tb::data::SeriesRequest::Names& names)
      : is_set_(is_set), names_(names.names().begin(), names.names().end()) {}
  bool Passes(const std::string& name) const { return !is_set_ || names_.contains(name); }

 private:
  bool is_set_;
  std::set<std::string> names_;
};

// Unset if it has no point.
std::optional<ScalarPoint> LastOf(const Series& series) {
  if (series.stored) return series.stored->last();
  return series.scalars ? series.scalars->last() : std::nullopt;
}

template <typename Message>
Message Describe(const Series& series) {
  Message message;
  message.set_max_step(LastOf(series).value_or(ScalarPoint()).step);
  message.set_max_wall_time(series.max_wall_time);
  *message.mutable_summary_metadata() = series.metadata;
  return message;
}

std::string MetadataBytes(const Series& series) {
  if (series.metadata.data_class() != SummaryMetadata::DATA_CLASS_BLOB_SEQUENCE)
    return Describe<tb::data::SeriesMetadata>(series).SerializeAsString();
  auto message = Describe<tb::data::BlobSequenceMetadata>(series);
  message.set_max_length(series.max_blobs);
  return message.SerializeAsString();
}

std::string ScalarBytes(const Sampler<ScalarPoint>& sampler, size_t points) {
  tb::data::ScalarData data;
  for (const ScalarPoint& point : sampler.Sample(points)) {
    data.add_step(point.step);
    data.add_wall_time(point.wall_time);
    data.add_value(point.value);
  }
  return data.SerializeAsString();
}

}  // namespace

DataProvider::Runs DataProvider::RunsFor(const Call& call) {
  if (!source_) source_ = OpenSource(logdir_, {}).value_or(nullptr);
  if (source_ && call.arrived >= listed_) {
    listed_ = Now();
    FilesByFolder folders = ListByFolder(*source_);
    std::erase_if(runs_, [&](const auto& entry) { return !folders.contains(entry.first); });
    for (auto& [folder, files] : folders) runs_[folder].SetFiles(std::move(files));
  }
  Runs runs;
  for (auto& [folder, run] : runs_) {
    if (call.token.Covers(folder)) runs.emplace(folder.empty() ? "." : RepairUtf8(folder), &run);
  }
  return runs;
}

void DataProvider::Update(const Runs& runs, Duration patience, const Call& call) {
  // A call that has queued for long still reads what a live run has added.
  const Instant deadline =
      std::max(call.arrived + patience, Now() + std::chrono::milliseconds(100));
  for (const auto& [name, run] : runs) run->Update(*source_, deadline);
}

ReadProgress DataProvider::ReadOn(const Call& call) {
  const Runs runs = RunsFor(call);
  Update(runs, std::chrono::seconds(1), call);
  ReadProgress progress;
  for (const auto& [name, run] : runs) {
    progress.bytes_left += run->BytesLeft();
    for (const SourceFile& file : run->files()) progress.bytes += file.size;
  }
  return progress;
}

absl::StatusOr<std::string> DataProvider::Answer(const std::string& rpc, const std::string& request,
                                                 const Call& call) {
  if (rpc == "GetExperiment") {
    tb::data::GetExperimentResponse response;
    response.set_data_location(RepairUtf8(HostName() + ":" + logdir_));
    return response.SerializeAsString();
  }
  if (rpc == "ReadBlob") {
    tb::data::BlobKey key;
    if (!key.ParseFromString(request)) return Invalid("the request is no valid message");
    return ReadBlob(key.key(), call);
  }
  if (rpc == "ListRuns" || rpc == "ListPlugins") {
    const Runs runs = RunsFor(call);
    Update(runs, kPatience, call);
    tb::data::ListRunsResponse listed;
    std::set<std::string> plugins;
    for (const auto& [name, run] : runs) {
      const std::optional<double> start = run->start_unix_seconds();
      if (!start) continue;
      tb::data::ListRunsResponse::Run& entry = *listed.add_runs();
      entry.set_name(name);
      entry.set_start_time(*start);
      for (const auto& [tag, series] : run->series())
        plugins.insert(series.metadata.plugin_data().plugin_name());
    }
    tb::data::ListPluginsResponse named;
    for (const std::string& plugin : plugins) named.add_plugins()->set_name(plugin);
    return rpc == "ListRuns" ? listed.SerializeAsString() : named.SerializeAsString();
  }
  for (const auto& [noun, data_class] :
       {std::pair("Scalars", SummaryMetadata::DATA_CLASS_SCALAR),
        std::pair("Tensors", SummaryMetadata::DATA_CLASS_TENSOR),
        std::pair("BlobSequences", SummaryMetadata::DATA_CLASS_BLOB_SEQUENCE)}) {
    const bool reads = rpc == absl::StrCat("Read", noun);
    if (!reads && rpc != absl::StrCat("List", noun)) continue;
    tb::data::SeriesRequest parsed;
    if (!parsed.ParseFromString(request)) return Invalid("the request is no valid message");
    return AnswerAboutSeries(data_class, reads, parsed, call);
  }
  return absl::UnimplementedError("there is no RPC " + Quoted(rpc));
}

absl::StatusOr<std::string> DataProvider::AnswerAboutSeries(SummaryMetadata::DataClass data_class,
                                                            bool reads,
                                                            const tb::data::SeriesRequest& request,
                                                            const Call& call) {
  if (request.plugin().name().empty()) return Invalid("the request names no plugin");
  const int64_t asked = request.downsample().num_points();
  if (reads && (!request.has_downsample() || asked < 0))
    return Invalid("the request must ask for 0 points or more");
  // By `--samples_per_plugin=scalars=0`, people mean all.
  const auto points = static_cast<size_t>(asked == 0 ? kMaxPoints : std::min(asked, kMaxPoints));
  const NameFilter run_filter(request.filter().has_runs(), request.filter().runs());
  const NameFilter tag_filter(request.filter().has_tags(), request.filter().tags());
  Runs runs = RunsFor(call);
  std::erase_if(runs, [&](const auto& entry) { return !run_filter.Passes(entry.first); });
  for (const auto& [name, run] : runs) run->KeepAtLeast(reads ? points : 0);
  Update(runs, kPatience, call);

  tb::data::SeriesResponse response;
  size_t bytes = 0;
  for (const auto& [name, run] : runs) {
    tb::data::SeriesResponse::Run entry;
    for (const auto& [tag, series] : run->series()) {
      if (series.metadata.data_class() != data_class || !tag_filter.Passes(tag) ||
          !LastOf(series) || series.metadata.plugin_data().plugin_name() != request.plugin().name())
        continue;
      tb::data::SeriesResponse::Tag& one = *entry.add_tags();
      one.set_name(tag);
      if (!reads) {
        one.set_body(MetadataBytes(series));
      } else {
        one.set_body(series.scalars ? ScalarBytes(*series.scalars, points)
                                    : ReadStored(*run, series, points, kMaxReplyBytes - bytes));
      }
      bytes += tag.size() + one.body().size();
      if (bytes > kMaxReplyBytes)
        return Invalid(
            "the reply would be over the limit of 200 MiB; ask for fewer series or points");
    }
    entry.set_name(name);
    if (!entry.tags().empty()) *response.add_runs() = std::move(entry);
  }
  return response.SerializeAsString();
}

// Stops reading once the result is larger than `most_bytes`.
std::string DataProvider::ReadStored(const RunSeries& run, const Series& series, size_t points,
                                     size_t most_bytes) {
  tb::data::StoredData data;
  size_t bytes = 0;
  for (const StoredPoint& point : series.stored->Sample(points)) {
    const SourceFile& file = run.files()[point.position.file];
    if (series.metadata.data_class() == SummaryMetadata::DATA_CLASS_BLOB_SEQUENCE) {
      tb::data::BlobSequence sequence;
      for (uint32_t i = 0; i < point.blobs; ++i) {
        sequence.add_blobs()->set_key(
            KeyOf({StableHash(file.path), point.position.offset,
                   std::bit_cast<uint64_t>(point.wall_time), point.index, i}));
      }
      data.add_value(sequence.SerializeAsString());
    } else {
      auto value = ReadValue(*source_, file, point.position.offset, point.index, point.wall_time);
      if (!value) continue;
      data.add_value(TensorOf(*std::move(value)).SerializeAsString());
    }
    data.add_step(point.step);
    data.add_wall_time(point.wall_time);
    bytes += data.value().rbegin()->size();
    if (bytes > most_bytes) break;
  }
  return data.SerializeAsString();
}

absl::StatusOr<std::string> DataProvider::ReadBlob(const std::string& key, const Call& call) {
  const std::optional<KeyParts> parsed = PartsOf(key);
  if (!parsed) return Invalid("%s is no blob key", Quoted(key));
  const KeyParts& parts = *parsed;
  for (const auto& [name, run] : RunsFor(call)) {
    for (const SourceFile& file : run->files()) {
      if (StableHash(file.path) != parts[kPathHash]) continue;
      std::vector<std::string> blobs =
          BlobsOf(ReadValue(*source_, file, parts[kOffset], parts[kValueIndex],
                            std::bit_cast<double>(parts[kTime]))
                      .value_or(tb::Summary::Value()));
      if (parts[kBlobIndex] >= blobs.size()) continue;
      tb::data::ReadBlobResponse response;
      response.set_data(std::move(blobs[parts[kBlobIndex]]));
      return response.SerializeAsString();
    }
  }
  return absl::NotFoundError("there is no blob " + Quoted(key));
}

}  // namespace summaryd
