#include "summaryd/events/event_reader.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "summaryd/events/framing.h"
#include "summaryd/follow/file_judge.h"
#include "summaryd/tb/event.pb.h"

namespace summaryd {
namespace {

using ::testing::ElementsAre;

std::string FrameOf(const std::string& text) {
  tb::Event event;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &event));
  std::string frame;
  AppendFrame(event, frame);
  return frame;
}

Counts CountsIn(const std::string& value) {
  const std::string frame = FrameOf("summary { value { tag: 't' " + value + " } }");
  Event event;
  EXPECT_TRUE(ParseEvent(ParseTfRecord(frame).payload, event));
  return event.values.at(0).reading.counts;
}

TEST(EventReaderTest, CountsWhatAHistogramLeftOutOfItsBuckets) {
  EXPECT_EQ(CountsIn("histo { min: nan max: nan num: 10 bucket: [3, 4] }"),
            (Counts{.nan = 3, .size = 10}));
  EXPECT_EQ(CountsIn("histo { min: -inf max: inf sum: nan num: 9 bucket: 7 }"),
            (Counts{.pos_inf = 1, .neg_inf = 1, .size = 9}));
  // Values beyond the last edge are finite, and so is a tensor whose squares overflow.
  EXPECT_EQ(CountsIn("histo { max: 1e300 sum_squares: inf num: 9 bucket: 7 }"), Counts{.size = 9});
}

TEST(EventReaderTest, ReadsEachEncodingOfAScalar) {
  const Counts nan = {.nan = 1, .size = 1};
  EXPECT_EQ(CountsIn("simple_value: nan"), nan);
  EXPECT_EQ(CountsIn("tensor { dtype: DT_DOUBLE double_val: nan }"), nan);
  EXPECT_EQ(CountsIn(R"(tensor { dtype: DT_FLOAT tensor_content: '\0\0\300\177' })"), nan);
  EXPECT_EQ(CountsIn("tensor { dtype: DT_STRING string_val: 'nan' }"), Counts());
}

TEST(EventReaderTest, AnyOneFlippedByteCostsOneEvent) {
  const std::string first = FrameOf("step: 1");
  const std::string second = FrameOf("step: 2 file_version: 'some more bytes'");
  for (size_t at = 0; at < second.size(); ++at) {
    std::string file = first + second + FrameOf("step: 3");
    file[first.size() + at] ^= 1;
    std::vector<int64_t> steps;
    std::vector<uint64_t> damage;
    FrameScanner().Scan(file, EventsOfFrames([&](const Event& event, uint64_t, uint64_t) {
                          steps.push_back(event.step);
                        }),
                        [&](uint64_t offset, std::string_view) { damage.push_back(offset); });
    EXPECT_THAT(steps, ElementsAre(1, 3));
    EXPECT_THAT(damage, ElementsAre(first.size()));
  }
}

TEST(EventReaderTest, ReadsAWholeValue) {
  const std::string frame =
      FrameOf("summary { value { tag: 'i' image { width: 2 encoded_image_string: 'png' } } }");
  Event event;
  ASSERT_TRUE(ParseEvent(ParseTfRecord(frame).payload, event));
  EXPECT_EQ(event.values.at(0).kind, EventValue::Kind::kImage);
  EXPECT_EQ(event.values.at(0).Whole()->image().encoded_image_string(), "png");
}

TEST(FileJudgeTest, KnowsAfterARestartThatATagWasFinite) {
  v1::AttachPosition position;
  std::vector<v1::Record> facts;
  uint64_t offset = 0;
  for (const std::string value : {"1", "inf"}) {
    FileJudge judge(position);
    const std::string frame = FrameOf("summary { value { tag: 't' simple_value: " + value + " } }");
    Event event;
    ASSERT_TRUE(ParseEvent(ParseTfRecord(frame).payload, event));
    judge.Observe(event, std::exchange(offset, offset + frame.size()), facts, nullptr);
    judge.Save(position);
  }
  ASSERT_EQ(facts.size(), 1);
  EXPECT_FALSE(facts[0].finding().inf_from_start());
}

}  // namespace
}  // namespace summaryd
