// The public C++ API, with the real helper behind it.
#include <spng.h>
#include <summaryd/writer.h>

#include <cstdlib>
#include <span>

#include "tests/support/fake_disk.h"
#include "tests/support/temp_dir.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::chrono::seconds kPatience(60);

// The first channel of each pixel.
std::vector<int> Decode(const tb::Summary::Image& image) {
  const std::unique_ptr<spng_ctx, void (*)(spng_ctx*)> context(spng_ctx_new(0), spng_ctx_free);
  const std::string& png = image.encoded_image_string();
  std::vector<uint8_t> rgb(size_t{3} * image.height() * image.width());
  EXPECT_EQ(spng_set_png_buffer(context.get(), png.data(), png.size()), 0);
  EXPECT_EQ(spng_decode_image(context.get(), rgb.data(), rgb.size(), SPNG_FMT_RGB8, 0), 0);
  std::vector<int> reds;
  for (size_t i = 0; i < rgb.size(); i += 3) reds.push_back(rgb[i]);
  return reds;
}

class WriterTest : public testing::Test {
 protected:
  Writer Open() {
    setenv("SUMMARYD_SPOOL", (root_.path() + "/spool").c_str(), 1);
    return Writer({.log_dir = log_dir_});
  }

  std::vector<tb::Summary::Value> Stored() {
    EXPECT_TRUE(writer_.Flush(kPatience));
    std::vector<tb::Summary::Value> values;
    for (const tb::Event& event : EventsIn(RealDisk(), log_dir_)) {
      values.insert(values.end(), event.summary().value().begin(), event.summary().value().end());
    }
    return values;
  }

  TempDir root_;
  std::string log_dir_ = root_.path() + "/run";
  Writer writer_ = Open();
};

TEST_F(WriterTest, TakesRangesMatricesTensorsAndExpressions) {
  const std::array<float, 6> values = {1, 2, 3, 4, 5, 6};
  const Eigen::Map<const Eigen::Matrix<float, 2, 3>> matrix(values.data());
  const Eigen::TensorMap<const Eigen::Tensor<float, 3>> tensor(values.data(), 1, 2, 3);
  Eigen::MatrixXd padded = Eigen::MatrixXd::Constant(4, 5, 99);
  padded.block(1, 1, 2, 3) = matrix.cast<double>();

  writer_.AddHistogram("h", std::span(values), 0);
  writer_.AddHistogram("h", std::vector<int64_t>{1, 2, 3, 4, 5, 6}, 1);
  writer_.AddHistogram("h", matrix, 2);
  writer_.AddHistogram("h", padded.block(1, 1, 2, 3).transpose(), 3);
  writer_.AddHistogram("h", matrix.array().cast<Eigen::half>(), 4);
  writer_.AddHistogram("h", matrix.cast<Eigen::bfloat16>(), 5);
  writer_.AddHistogram("h", Eigen::Matrix2f::Identity() * matrix, 6);
  writer_.AddHistogram("h", tensor, 7);
  writer_.AddHistogram("h", tensor.square().sqrt().round(), 8);
  writer_.AddHistogram("h", tensor.chip(0, 0), 9);
  const Eigen::Tensor<float, 3> copy = tensor;
  writer_.AddHistogram("h", Eigen::TensorRef<Eigen::Tensor<float, 3>>(copy), 10);

  const std::vector<tb::Summary::Value> stored = Stored();
  ASSERT_EQ(stored.size(), 11);
  for (const tb::Summary::Value& value : stored) {
    const tb::HistogramProto& histogram = value.histo();
    EXPECT_THAT((std::array{histogram.min(), histogram.max(), histogram.num(), histogram.sum(),
                            histogram.sum_squares()}),
                ElementsAre(1, 6, 6, 21, 91));
  }
}

TEST_F(WriterTest, AnImageIsTheSameInEveryLayout) {
  Eigen::Matrix<uint8_t, 2, 3> column_major;
  column_major << 1, 2, 3, 4, 5, 6;
  const Eigen::Matrix<uint8_t, 2, 3, Eigen::RowMajor> row_major = column_major;
  writer_.AddImage("i", column_major, 0);
  writer_.AddImage("i", row_major, 1);
  writer_.AddImage("i", column_major.transpose(), 2, "WH");
  writer_.AddImage("i", Eigen::TensorMap<Eigen::Tensor<uint8_t, 3>>(column_major.data(), 1, 2, 3),
                   3);
  writer_.AddImage("i", std::span(row_major.data(), 6), 4, {.height = 2, .width = 3});
  writer_.AddImage("i", (column_major.array().cast<float>() + 0.5F) / 255, 5);

  const std::vector<tb::Summary::Value> stored = Stored();
  ASSERT_EQ(stored.size(), 6);
  for (const tb::Summary::Value& value : stored) {
    EXPECT_EQ(value.image().width(), 3);
    EXPECT_THAT(Decode(value.image()), ElementsAre(1, 2, 3, 4, 5, 6));
  }
}

TEST_F(WriterTest, AWrongCallThrowsAndNamesTheTag) {
  const std::vector<float> six(6);
  EXPECT_THAT([&] { writer_.AddImage("mine", six, 0); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("\"mine\"")));
  EXPECT_THAT(([&] { writer_.AddImage("mine", six, 0, {.height = 2, .width = 2}); }),
              ThrowsMessage<std::invalid_argument>(HasSubstr("\"mine\": shape [6]")));
  EXPECT_THAT([&] { writer_.AddScalar("a\xFF", 1, 0); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("not UTF-8")));
  EXPECT_THAT([] { Writer({.run = ".."}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("leave the logdir")));
  EXPECT_THAT(([&] { writer_.Alert("mine", "fatal"); }),
              ThrowsMessage<std::invalid_argument>(HasSubstr("\"fatal\"")));
  EXPECT_TRUE(Stored().empty());
}

TEST_F(WriterTest, RepairsTextAndTakesEmptyArrays) {
  writer_.AddText("t", "a\xFF", 0);
  writer_.AddHistogram("h", Eigen::MatrixXf(), 0);
  writer_.AddHistogram("h", Eigen::Tensor<float, 2>(0, 3), 0);
  const std::vector<tb::Summary::Value> stored = Stored();
  ASSERT_EQ(stored.size(), 3);
  EXPECT_EQ(stored[0].tensor().string_val(0), "a\uFFFD");
  EXPECT_EQ(stored[2].histo().num(), 0);
}

TEST_F(WriterTest, ThreadsMayLogFlushAndCloseAtOnce) {
  constexpr int64_t kSteps = 3000;
  {
    std::vector<std::jthread> threads;
    for (const std::string tag : {"a", "b", "c"}) {
      threads.emplace_back([this, tag] {
        for (int64_t step = 0; step < kSteps; ++step) {
          writer_.AddScalar(tag, 1, step);
          if (step % 1000 == 0) writer_.Flush(kPatience);
          if (step % 1000 == 500) writer_.Close();
        }
      });
    }
  }
  writer_.Close();
  for (const char* tag : {"a", "b", "c"})
    EXPECT_EQ(StepsIn(RealDisk(), log_dir_, tag), FirstSteps(kSteps)) << tag;
}

}  // namespace
}  // namespace summaryd
