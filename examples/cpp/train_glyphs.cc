// Trains a two-layer classifier on noisy pictures of digits, with a bug that ends in NaN.
//
// The loss takes the log of a softmax, and its gradient divides by it. Once the model is sure
// enough of itself, a probability underflows to 0, and both are NaN.
//
//   summaryd serve --logdir runs --tensorboard &
//   train_glyphs 127.0.0.1:7006

#include <summaryd/writer.h>

#include <Eigen/Core>
#include <array>
#include <cmath>
#include <exception>
#include <iostream>
#include <random>
#include <string_view>

namespace {

using Eigen::ArrayXXf;
using Eigen::MatrixXf;

constexpr Eigen::Index kHeight = 5;
constexpr Eigen::Index kWidth = 3;
constexpr Eigen::Index kHidden = 32;
constexpr Eigen::Index kBatch = 64;
constexpr int kMaxSteps = 5000;
constexpr int kStepsAfterNan = 30;  // An unwatched job would go on all night.

// Each digit, row by row.
constexpr std::array<std::string_view, 10> kGlyphs = {
    "####.##.##.####", ".#.##..#..#.###", "###..#####..###", "###..####..####", "#.##.####..#..#",
    "####..###..####", "####..####.####", "###..#..#..#..#", "####.#####.####", "####.####..####"};

// One column an example.
struct Batch {
  MatrixXf pixels = MatrixXf::Zero(kHeight * kWidth, kBatch);
  ArrayXXf targets = ArrayXXf::Zero(kGlyphs.size(), kBatch);
};

Batch DrawBatch(std::mt19937& random) {
  std::normal_distribution<float> noise(0, 0.15F);
  Batch batch;
  for (Eigen::Index example = 0; example < kBatch; ++example) {
    const size_t digit = random() % kGlyphs.size();
    batch.targets(static_cast<Eigen::Index>(digit), example) = 1;
    for (Eigen::Index i = 0; i < kHeight * kWidth; ++i) {
      batch.pixels(i, example) = (kGlyphs[digit][i] == '#' ? 1.0F : 0.0F) + noise(random);
    }
  }
  return batch;
}

// A weight matrix that learns by RMSprop.
class Layer {
 public:
  Layer(Eigen::Index rows, Eigen::Index columns, std::mt19937& random)
      : weights_(rows, columns), mean_square_(ArrayXXf::Zero(rows, columns)) {
    std::normal_distribution<float> initial(0, 0.2F);
    for (float& weight : weights_.reshaped()) weight = initial(random);
  }

  const MatrixXf& weights() const { return weights_; }

  void Update(const ArrayXXf& gradient) {
    mean_square_ = (0.9F * mean_square_) + (0.1F * gradient.square());
    weights_.array() -= 0.02F * gradient / (mean_square_.sqrt() + 1e-8F);
  }

 private:
  MatrixXf weights_;
  ArrayXXf mean_square_;
};

void Train(summaryd::Writer& writer) {
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  Layer fc1(kHidden, kHeight * kWidth, random);
  Layer fc2(kGlyphs.size(), kHidden, random);

  for (int step = 0, bad_steps = 0; step < kMaxSteps && bad_steps < kStepsAfterNan; ++step) {
    const Batch batch = DrawBatch(random);
    const MatrixXf hidden = (fc1.weights() * batch.pixels).cwiseMax(0);
    const ArrayXXf logits = fc2.weights() * hidden;
    const ArrayXXf odds = (logits.rowwise() - logits.colwise().maxCoeff()).unaryExpr([](float x) {
      return std::exp(x);
    });
    const ArrayXXf softmax = odds.rowwise() / odds.colwise().sum();
    const float loss = -(batch.targets * softmax.log()).sum() / kBatch;  // The bug.

    const ArrayXXf d_softmax = -batch.targets / softmax / kBatch;
    const MatrixXf d_logits =
        softmax * (d_softmax.rowwise() - (d_softmax * softmax).colwise().sum());
    const MatrixXf d_hidden =
        (fc2.weights().transpose() * d_logits).array() * (hidden.array() > 0).cast<float>();
    fc2.Update(d_logits * hidden.transpose());
    fc1.Update(d_hidden * batch.pixels.transpose());

    writer.AddScalar("loss", loss, step);
    if (step % 10 == 0) {
      writer.AddHistogram("logits", logits, step);
      writer.AddHistogram("fc1/weights", fc1.weights(), step);
      writer.AddHistogram("fc2/weights", fc2.weights(), step);
    }
    if (step % 100 == 0) {
      writer.AddImage("input", batch.pixels.col(0), step, {.height = kHeight, .width = kWidth});
      std::cout << "step " << step << "  loss " << loss << '\n';
    }
    if (std::isnan(loss)) ++bad_steps;
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    // With no address the run is written to log_dir, and needs no server.
    summaryd::Writer writer({.log_dir = "runs/glyphs", .address = argc > 1 ? argv[1] : ""});
    Train(writer);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
