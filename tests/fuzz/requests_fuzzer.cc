// What clients send, all the way to the event files.
#include <algorithm>
#include <cmath>
#include <future>

#include "runtime/base/text.h"
#include "summaryd/config/config_file.h"
#include "summaryd/daemon/write_session.h"
#include "tests/fuzz/fuzzing.h"
#include "tests/support/fake_call.h"
#include "tests/support/fake_disk.h"
#include "tests/support/records.h"

namespace summaryd {
namespace {

// What would stop one of TensorBoard's loaders, or blank a card.
void RequireHarmless(const tb::Event& event) {
  Require(std::isfinite(event.wall_time()));
  for (const tb::Summary::Value& value : event.summary().value()) {
    const tb::HistogramProto& histogram = value.histo();
    const auto finite = [](double edge) { return std::isfinite(static_cast<float>(edge)); };
    Require(!value.tag().empty() && histogram.bucket_size() == histogram.bucket_limit_size());
    Require(finite(histogram.min()) && finite(histogram.max()) &&
            std::ranges::all_of(histogram.bucket_limit(), finite));
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  FakeDisk disk;
  DaemonOptions options;
  options.logdir = "/logs";
  options.disk = &disk;
  options.threads = 1;
  static const std::vector<Rule> kRules =
      ParseConfig(R"(rule = [{on = "bound", max = 1}, {on = "spike", window = 5}, {stop = true}])",
                  "")
          .config.rules;
  options.config.rules = kRules;
  RunRegistry runs(options);

  // As a call's first request, and as a later one in each lane.
  FakeCall(runs).Send(std::string(input));
  for (const v1::Lane lane : {v1::LANE_DATA, v1::LANE_URGENT}) {
    v1::ShipRequest request;
    *request.mutable_header() = HeaderOf(7);
    request.set_lane(lane);
    FakeCall call(runs);
    call.Send(request.SerializeAsString());
    const FakeCall::State state = call.Send(request.SerializeAsString().append(input));
    for (const v1::Notice& notice : state.responses.notices())
      Require(IsUtf8(notice.key()) && IsUtf8(notice.text()));
  }

  std::promise<void> answered;
  HandleWrite(
      runs, Caller(), std::string(input), "ru%6e",
      [&](const absl::StatusOr<v1::WriteResponse>& reply) {
        Require(!reply.ok() || v1::WriteResponse().ParseFromString(reply->SerializeAsString()));
        answered.set_value();
      });
  answered.get_future().wait();
  Require(runs.Drain(std::chrono::seconds(60)));
  Require(
      v1::GetStatusResponse().ParseFromString(runs.context().board.Snapshot().SerializeAsString()));
  std::ranges::for_each(EventsIn(disk, "/logs/run"), RequireHarmless);
}

}  // namespace summaryd
