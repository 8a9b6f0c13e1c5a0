#include "runtime/numerics/default_buckets.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

namespace summaryd {
namespace {

// Slots grow with a value's bit pattern within each sign:
//   0 to 774     positive values, from the bucket that holds 0 to the one above the last edge
//   775          -0.0, which belongs with +0.0
//   776 to 1550  negative values, from the bucket just below 0 to the one below the first edge
//   1551         non-finite values
constexpr size_t kPositiveEdges = 774;
constexpr size_t kNegativeZeroSlot = kPositiveEdges + 1;
constexpr size_t kNonFiniteSlot = DefaultBucketCounter::kSlots - 1;

std::vector<double> MakeEdges() {
  std::vector<double> edges((2 * kPositiveEdges) + 1);
  double edge = 1e-12;
  for (size_t i = 1; i <= kPositiveEdges; ++i, edge *= 1.1) {
    edges[kPositiveEdges + i] = edge;
    edges[kPositiveEdges - i] = -edge;
  }
  return edges;
}

// A float's sign, exponent and top four mantissa bits name a cell that spans a ratio of at most
// 17/16. That is below 1.1, so a cell holds at most one edge. Each cell has an addend that carries
// into the next slot exactly at that edge: slot = (bits + addend[cell]) >> kShift.
template <typename T>
class SlotTable {
 public:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr unsigned kShift = std::numeric_limits<T>::digits - 1 - 4;

  SlotTable() : addends_((~Bits{0} >> kShift) + 1) {
    const std::span<const double> edges = DefaultEdges().subspan(kPositiveEdges + 1);
    std::vector<Bits> positive;
    std::vector<Bits> negative = {1};
    for (const double edge : edges) {
      positive.push_back(FirstBits(edge, /*or_equal=*/edge != edges.back()));
      negative.push_back(FirstBits(edge, /*or_equal=*/false));
    }
    Fill(0, 0, positive);
    Fill(std::bit_cast<Bits>(T{-0.0}), kNegativeZeroSlot, negative);
  }

  static const SlotTable& Get() {
    static const auto* const kTable = new SlotTable();
    return *kTable;
  }

  const Bits* addends() const { return addends_.data(); }

 private:
  // The bits of the smallest T above `edge`, or equal to it.
  static Bits FirstBits(double edge, bool or_equal) {
    const auto nearest = static_cast<T>(edge);
    const bool reached = nearest > edge || (or_equal && nearest == edge);
    return std::bit_cast<Bits>(nearest) + (reached ? 0 : 1);
  }

  // Fills the cells of one sign. The slot goes up by one at each magnitude in `steps`.
  void Fill(Bits sign, size_t slot, const std::vector<Bits>& steps) {
    constexpr Bits kCell = Bits{1} << kShift;
    constexpr auto kInf = std::bit_cast<Bits>(std::numeric_limits<T>::infinity());
    auto next = steps.begin();
    for (Bits low = 0; low <= ~Bits{0} >> 1U; low += kCell) {
      for (; next != steps.end() && *next <= low; ++next) ++slot;
      const Bits carry = next != steps.end() && *next < low + kCell ? low + kCell - *next : 0;
      const auto base = static_cast<Bits>(low >= kInf ? kNonFiniteSlot : slot) << kShift;
      addends_[(sign | low) >> kShift] = base + carry - (sign | low);
    }
  }

  std::vector<Bits> addends_;
};

}  // namespace

std::span<const double> DefaultEdges() {
  static const auto* const kEdges = new std::vector<double>(MakeEdges());
  return *kEdges;
}

void DefaultBucketCounter::BuildTables() {
  SlotTable<float>::Get();
  SlotTable<double>::Get();
}

template <typename T>
void DefaultBucketCounter::AddAny(std::span<const T> values) {
  using Table = SlotTable<T>;
  const typename Table::Bits* addends = Table::Get().addends();
  const auto slot_of = [addends](const T& value) {
    typename Table::Bits bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    return (bits + addends[bits >> Table::kShift]) >> Table::kShift;
  };

  if (tallied_ + values.size() > std::numeric_limits<uint32_t>::max()) Spill();
  tallied_ += values.size();
  size_t i = 0;
  for (; i + 8 <= values.size(); i += 8) {
    std::array<size_t, 8> slots;
#pragma GCC unroll 8
    for (size_t j = 0; j < 8; ++j) slots[j] = slot_of(values[i + j]);
#pragma GCC unroll 8
    for (size_t j = 0; j < 8; ++j) ++tallies_[j % 4][slots[j]];
  }
  for (; i < values.size(); ++i) ++tallies_[0][slot_of(values[i])];
}

void DefaultBucketCounter::Add(std::span<const float> values) { AddAny(values); }
void DefaultBucketCounter::Add(std::span<const double> values) { AddAny(values); }

void DefaultBucketCounter::Spill() {
  for (auto& tally : tallies_) {
    for (size_t slot = 0; slot < kSlots; ++slot) totals_[slot] += tally[slot];
    tally.fill(0);
  }
  tallied_ = 0;
}

std::vector<uint64_t> DefaultBucketCounter::Finish() {
  Spill();
  constexpr size_t kZeroBucket = kPositiveEdges + 1;
  std::vector<uint64_t> counts(DefaultEdges().size() + 1);
  for (size_t i = 0; i <= kPositiveEdges; ++i) {
    counts[kZeroBucket + i] = totals_[i];
    counts[kZeroBucket - 1 - i] = totals_[kNegativeZeroSlot + 1 + i];
  }
  counts[kZeroBucket] += totals_[kNegativeZeroSlot];
  return counts;
}

}  // namespace summaryd
