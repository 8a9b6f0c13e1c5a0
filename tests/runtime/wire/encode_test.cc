// The hand-numbered encoders against the generated classes.
#include "runtime/wire/encode.h"

#include <google/protobuf/text_format.h>

#include "runtime/base/limits.h"
#include "summaryd/v1/records.pb.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

constexpr Point kPoint = {.tag = "t", .step = -3, .wall_time_unix_seconds = 1.5};
constexpr const char* kCommon = R"(tag: "t" step: -3 wall_time_unix_seconds: 1.5 )";

template <typename Message = v1::Record>
void ExpectEncodes(std::string_view bytes, const std::string& text) {
  Message actual;
  Message expected;
  ASSERT_TRUE(actual.ParseFromString(std::string(bytes)));
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &expected));
  EXPECT_EQ(actual.ShortDebugString(), expected.ShortDebugString());
}

void ExpectRecord(std::string_view bytes, const std::string& kind) {
  ExpectEncodes(bytes, kCommon + kind);
}

TEST(EncodeTest, Scalar) {
  std::array<char, kMaxTagBytes + kScalarOverheadBytes> buffer{};
  const auto put = [&](const Point& point, double value) {
    return std::string(buffer.data(), PutScalar(point, value, buffer.data()));
  };
  ExpectRecord(put(kPoint, 0), "scalar: 0");
  EXPECT_EQ(put(kPoint, 1.5), EncodeScalar(kPoint, 1.5));
  ExpectRecord(EncodeScalar(kPoint, 0, /*new_style=*/true), "scalar: 0 new_style: true");
  const std::string longest(kMaxTagBytes, 'x');
  ExpectEncodes(put({.tag = longest, .step = -1}, NAN),
                "tag: '" + longest + "' step: -1 wall_time_unix_seconds: 0 scalar: nan");
}

TEST(EncodeTest, Histogram) {
  const Stats stats = {
      .counts = {.nan = 1, .size = 4}, .min = 1, .max = 2, .sum = 4, .sum_squares = 6};
  ExpectRecord(EncodeHistogram(kPoint, {.stats = stats, .limits = {1, 3}, .counts = {0, 3}}),
               "histogram { min: 1 max: 2 num: 3 sum: 4 sum_squares: 6 bucket_limits: [1, 3] "
               "bucket_counts: [0, 3] }");
}

TEST(EncodeTest, ImageTextPurgeAndRefusal) {
  ExpectRecord(EncodeImage(kPoint, {.height = 1, .width = 2, .channels = 3, .pixels = "abcdef"}),
               "image { height: 1 width: 2 channels: 3 pixels: 'abcdef' }");
  ExpectRecord(EncodeText(kPoint, {}), "text: ''");
  ExpectRecord(EncodePurge(kPoint), "purge {}");
  ExpectRecord(EncodeRefusal(kPoint, "why"), "gap { cause: CAUSE_REFUSED detail: 'why' }");
}

TEST(EncodeTest, Finding) {
  const Watched watched = {
      .phase = Phase::kBackward,
      .subject = Subject::kState,
      .dtype = "d",
      .shape = {2, 3},
      .op = "o",
      .source = "s",
      .made = true,
      .uncounted = true,
      .evidence = "e",
      .lead_up = {{.name = "n", .subject = Subject::kFlow, .recent = {{.step = 1, .value = 2}}}},
      .with_loss = true,
      .sample = 0,
      .framework = "jax",
      .facts = "f",
      .fault = Fault::kInfiniteSlope,
      .code = "c",
      .batch = 0,
      .replay = Replay::kReceived,
      .note = "n",
      .stack = {{.path = "p", .line = 3, .function = "f"}},
      .divergence = Growth{.name = "w", .subject = Subject::kWeight, .recent = {}}};
  ExpectRecord(
      EncodeFinding(
          kPoint,
          {.counts = {.nan = 1, .pos_inf = 2, .neg_inf = 3, .size = 9},
           .occurrences = 4,
           .inf_from_start = true,
           .streaks = {{},
                       {.length = 2, .start_step = -1, .start_unix_seconds = 3, .start_order = 8}},
           .finite_unix_seconds = 6,
           .recent = {{.step = 7, .value = 0.5}},
           .receded = true,
           .harm = Harm::kStalled,
           .watched = watched,
           .timing = {.order = 9, .finite_after_order = 5, .finite_after_unix_seconds = 4},
           .attempt = 2,
           .under_watch = true,
           .spike = Spike{.value = 9, .usual = 2},
           .skips = {.for_damage = 3, .for_spikes = 1},
           .unchecked = {},
           .custom = CustomAlert{.text = "t", .severity = 2},
           .restarted = true,
           .prompted_by = "p"}),
      "finding { custom { text: 't' severity: 2 } restarted: true prompted_by: 'p' "
      "counts { nan: 1 pos_inf: 2 neg_inf: 3 size: 9 } occurrences: 4 "
      "timing { order: 9 finite_after_order: 5 finite_after_unix_seconds: 4 } attempt: 2 "
      "spike { value: 9 usual: 2 } skips { for_damage: 3 for_spikes: 1 } "
      "under_watch: true inf_from_start: true streaks {} finite_unix_seconds: 6 "
      "streaks { length: 2 start_step: -1 start_unix_seconds: 3 start_order: 8 } "
      "recent { step: 7 value: 0.5 } receded: true harm: HARM_STALLED watched { "
      "phase: PHASE_BACKWARD subject: SUBJECT_STATE dtype: 'd' shape: [2, 3] op: 'o' source: 's' "
      "made: true uncounted: true evidence: 'e' "
      "with_loss: true facts: 'f' fault: FAULT_INFINITE_SLOPE code: 'c' batch: 0 "
      "replay: REPLAY_RECEIVED note: 'n' sample: 0 framework: 'jax' "
      "stack { path: 'p' line: 3 function: 'f' } divergence { name: 'w' subject: SUBJECT_WEIGHT } "
      "lead_up { name: 'n' subject: SUBJECT_FLOW recent { step: 1 value: 2 } } } }");
  Finding recovery;
  recovery.recovered = true;
  ExpectRecord(EncodeFinding(kPoint, recovery), "finding { recovered: true timing {} }");
}

TEST(EncodeTest, FailureFitsTheControlBlockWhateverItHolds) {
  ExpectEncodes<v1::Exit>(EncodeFailure("T", "m", "s"),
                          "kind: KIND_FAILED type: 'T' message: 'm' source: 's'");
  const std::string junk(5000, '\xFF');
  const std::string bytes = EncodeFailure(junk, junk, junk);
  EXPECT_LE(bytes.size(), 1000);
  EXPECT_TRUE(v1::Exit().ParseFromString(bytes));
}

TEST(EncodeTest, Magnitudes) {
  ExpectEncodes<v1::Record>(
      EncodeMagnitudes(
          {.step = 3, .watch_id = 9, .places = {{"fc", Subject::kFlow}}, .values = {2}}, 5),
      "step: 3 wall_time_unix_seconds: 5 "
      "magnitudes { watch_id: 9 places { name: 'fc' subject: SUBJECT_FLOW } values: 2 }");
}

TEST(EncodeTest, StreamHeader) {
  ExpectEncodes<v1::StreamHeader>(
      EncodeStreamHeader({.stream_id = 1,
                          .job_id = 2,
                          .attempt_id = 3,
                          .started_unix_seconds = 4,
                          .run = "r",
                          .explicit_run = true,
                          .rank = 5,
                          .log_dir = "l",
                          .user = "u",
                          .host = "h",
                          .pid = 6,
                          .filename_suffix = "f",
                          .address = "a",
                          .webhook = "w",
                          .opened_unix_seconds = 7,
                          .config = "c",
                          .subrun = "s",
                          .credentials = "k",
                          .scheduler_job = "j",
                          .scheduler_restarts = 8}),
      "stream_id: 1 job_id: 2 attempt_id: 3 started_unix_seconds: 4 run: 'r' explicit_run: true "
      "rank: 5 "
      "log_dir: 'l' user: 'u' host: 'h' pid: 6 filename_suffix: 'f' address: 'a' webhook: 'w' "
      "opened_unix_seconds: 7 config: 'c' subrun: 's' credentials: 'k' scheduler_job: 'j' "
      "scheduler_restarts: 8");
}

}  // namespace
}  // namespace summaryd
