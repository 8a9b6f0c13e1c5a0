// The kernels against a pass that only reads the same memory. They take turns, so that a noisy
// machine disturbs all alike.
#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <iostream>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "runtime/base/clock.h"
#include "runtime/numerics/blocks.h"

namespace summaryd {
namespace {

constexpr int64_t kElements = int64_t{1} << 24U;
constexpr int kRounds = 51;

#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
uint64_t ReadOnly(const char* bytes, size_t size) {
  std::array<uint64_t, 16> seen{};
  for (size_t at = 0; at < size; at += sizeof seen) {
    for (size_t i = 0; i < seen.size(); ++i) {
      uint64_t word = 0;
      std::memcpy(&word, bytes + at + (i * sizeof word), sizeof word);
      seen[i] |= word;
    }
  }
  return std::ranges::max(seen);
}

template <typename T>
void Measure(const char* name, DataType type) {
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<T> values(kElements);
  std::ranges::generate(values, [&] { return static_cast<T>(normal(random)); });
  const TensorView view = {.data = values.data(),
                           .type = type,
                           .dimensions = {{.size = kElements, .stride_bytes = sizeof(T)}}};
  const std::array<std::function<double()>, 3> passes = {
      [&] { return ReadOnly(static_cast<const char*>(view.data), kElements * sizeof(T)); },
      [&] { return MaxMagnitude(view); }, [&] { return ComputeStats(view).sum_squares; }};
  std::array<std::vector<double>, 3> times;
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < passes.size(); ++i) {
      const Instant start = Now();
      if (passes[i]() <= 0) std::cerr << "a pass gave nothing\n";
      times[i].push_back(std::chrono::duration<double, std::milli>(Now() - start).count());
    }
  }
  for (std::vector<double>& column : times) std::ranges::sort(column);
  const auto report = [&](const char* what, size_t pass, double goal) {
    const double share = 100 * times[0][kRounds / 2] / times[pass][kRounds / 2];
    std::cout << absl::StrFormat("  %-16s%5.2f ms, %3.0f%% of its speed; goal %.0f%%: %s\n", what,
                                 times[pass][kRounds / 2], share, goal,
                                 share >= goal ? "met" : "MISSED");
  };
  std::cout << absl::StrFormat("16M %s: a read-only pass takes %.2f ms\n", name,
                               times[0][kRounds / 2]);
  report("finite check", 1, 90);
  report("full statistics", 2, 60);
}

}  // namespace
}  // namespace summaryd

int main() {  // NOLINT(bugprone-exception-escape): an abort says enough here
  summaryd::Measure<float>("float32", summaryd::DataType::kFloat32);
  summaryd::Measure<Eigen::bfloat16>("bfloat16", summaryd::DataType::kBFloat16);
}
