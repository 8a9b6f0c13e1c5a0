#include "summaryd/provider/reads.h"

#include "absl/strings/escaping.h"
#include "runtime/base/mutex.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/provider/data_provider.h"
#include "summaryd/view/logdir_journals.h"
#include "summaryd/view/logdir_view.h"

namespace summaryd {
namespace {

// TensorBoard passes any blob key on to its provider. So a question of the Numerics tab travels as
// one: this, and then its JSON in base64.
constexpr std::string_view kQuestionPrefix = "ask.";

Json ProgressQuestion() { return {{"what", "progress"}}; }

class LogdirReader {
 public:
  explicit LogdirReader(const std::string& logdir)
      : provider_(logdir), journals_(logdir), overview_(logdir), heat_maps_(logdir) {}

  absl::StatusOr<std::string> Answer(const ReadCall& call);

 private:
  absl::StatusOr<std::string> Explain(const ReadCall& call);
  Json AnswerQuestion(const Json& question, const DataProvider::Call& call);

  // Each part has its own lock, so that a long read holds up no other kind of call.
  Mutex provider_mutex_;
  DataProvider provider_ ABSL_GUARDED_BY(provider_mutex_);
  Mutex journals_mutex_;
  LogdirJournals journals_ ABSL_GUARDED_BY(journals_mutex_);
  Mutex overview_mutex_;
  LogdirView overview_ ABSL_GUARDED_BY(overview_mutex_);
  Mutex heat_maps_mutex_;
  LogdirView heat_maps_ ABSL_GUARDED_BY(heat_maps_mutex_);
};

absl::StatusOr<std::string> LogdirReader::Answer(const ReadCall& call) {
  if (call.method == kExplain) return Explain(call);
  if (call.method != kListIncidents && !call.method.starts_with(kDataProvider))
    return absl::UnimplementedError("there is no RPC " + Quoted(call.method));
  SUMMARYD_ASSIGN_OR_RETURN(const Token token, call.caller.MayRead());
  if (call.method == kListIncidents) {
    v1::ListIncidentsRequest request;
    if (!request.ParseFromString(call.request)) return Invalid("the request is no valid message");
    const MutexLock lock(journals_mutex_);
    return journals_
        .List(request.version(), [&](const std::string& run) { return token.Covers(run); })
        .SerializeAsString();
  }
  const std::string rpc = call.method.substr(kDataProvider.size());
  const DataProvider::Call reading = {.token = token, .arrived = call.arrived};
  if (tb::data::BlobKey key; rpc == "ReadBlob" && key.ParseFromString(call.request) &&
                             key.key().starts_with(kQuestionPrefix)) {
    std::string text;
    absl::WebSafeBase64Unescape(key.key().substr(kQuestionPrefix.size()), &text);
    tb::data::ReadBlobResponse response;
    response.set_data(Dump(AnswerQuestion(ParseQuestion(text), reading)));
    return response.SerializeAsString();
  }
  const MutexLock lock(provider_mutex_);
  return provider_.Answer(rpc, call.request, reading);
}

Json LogdirReader::AnswerQuestion(const Json& question, const DataProvider::Call& call) {
  if (question == ProgressQuestion()) {
    const MutexLock lock(provider_mutex_);
    const ReadProgress progress = provider_.ReadOn(call);
    return {{"bytes", progress.bytes}, {"bytes_left", progress.bytes_left}};
  }
  const auto covers = [&](const std::string& run) { return call.token.Covers(run); };
  if (question.contains("folder")) {
    const MutexLock lock(heat_maps_mutex_);
    return heat_maps_.Answer(question, covers);
  }
  const MutexLock lock(overview_mutex_);
  return overview_.Answer(question, covers);
}

absl::StatusOr<std::string> LogdirReader::Explain(const ReadCall& call) {
  v1::ExplainRequest request;
  if (!request.ParseFromString(call.request)) return Invalid("the request is no valid message");
  SUMMARYD_ASSIGN_OR_RETURN(const Token token,
                            call.caller.MayExplain(request.id().size() == kIncidentIdDigits));
  const MutexLock lock(journals_mutex_);
  v1::ExplainResponse response;
  SUMMARYD_ASSIGN_OR_RETURN(
      *response.mutable_story(),
      journals_.Explain(request.id(), [&](const std::string& run) { return token.Covers(run); }));
  return response.SerializeAsString();
}

}  // namespace

Reads ReadsOf(const std::string& logdir) {
  return [reader = std::make_shared<LogdirReader>(logdir)](const ReadCall& call) {
    return reader->Answer(call);
  };
}

absl::StatusOr<ReadProgress> ReadOn(const Reads& reads) {
  tb::data::BlobKey key;
  key.set_key(std::string(kQuestionPrefix) + absl::WebSafeBase64Escape(Dump(ProgressQuestion())));
  SUMMARYD_ASSIGN_OR_RETURN(const std::string bytes,
                            reads({.caller = {},
                                   .method = std::string(kDataProvider) + "ReadBlob",
                                   .request = key.SerializeAsString()}));
  tb::data::ReadBlobResponse response;
  const Json answer = ParseQuestion(response.ParseFromString(bytes) ? response.data() : "");
  if (!answer.contains("bytes_left")) return absl::InternalError("the answer is no summaryd's");
  return ReadProgress{.bytes_left = answer["bytes_left"], .bytes = answer["bytes"]};
}

}  // namespace summaryd
