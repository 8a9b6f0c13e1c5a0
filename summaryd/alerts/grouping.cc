#include "summaryd/alerts/grouping.h"

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "summaryd/alerts/incident.h"

namespace summaryd {
namespace {

using Tensor = v1::Incident::Tensor;

constexpr int kRecentValues = 8;

bool WasFiniteAtTwoStepsAfter(const Tensor& tensor, int64_t step) {
  std::set<int64_t> later;
  for (const v1::Sample& sample : tensor.recent()) {
    // A step above that of the bad value is from before the steps started again.
    if (sample.step() > step && sample.step() <= tensor.step()) later.insert(sample.step());
  }
  // A tag with many values a step has pushed its earlier steps out of `recent`.
  const bool one_step_fills_it = tensor.recent_size() == kRecentValues && !later.empty() &&
                                 tensor.recent(0).step() > step && *later.begin() - 1 > step;
  return later.size() > 1 || one_step_fills_it;
}

// For tensors of different processes and different series, where only the clocks can be compared.
// The processes of one rank share a clock. Across ranks, a small lead also needs the steps to
// agree.
bool StayedFiniteByTheClock(const Tensor& tensor, const Tensor& other) {
  const double lead = tensor.timing().finite_after_unix_seconds() - other.seen_unix_seconds();
  return lead > 0 && (tensor.rank() == other.rank() || lead > kClockErrorSeconds ||
                      WasFiniteAtTwoStepsAfter(tensor, other.step()));
}

// The earliest tensor of the same series on another rank, since the incident last began.
const Tensor* CounterpartOf(const v1::Incident& incident, const Tensor& tensor) {
  const uint64_t series = SeriesOf(tensor);
  const auto matches = [&](const Tensor& other) {
    return other.rank() != tensor.rank() && SeriesOf(other) == series;
  };
  if (incident.has_relapse()) return matches(incident.relapse()) ? &incident.relapse() : nullptr;
  if (matches(incident.first())) return &incident.first();
  const auto found = std::ranges::find_if(incident.followed(), matches);
  return found == incident.followed().end() ? nullptr : &*found;
}

// 0 if the incident has no tensor of that process.
uint64_t BeganInProcess(const v1::Incident& incident, uint64_t process) {
  uint64_t began = 0;
  for (const v1::Incident::Member& member : incident.members()) {
    if (member.process() == process && member.began_order() != 0 &&
        (began == 0 || member.began_order() < began)) {
      began = member.began_order();
    }
  }
  return began;
}

// Whether the tensor is of one watched model, and the incident of others in the same process.
// Models share an incident only if one can have handed its bad values to the other, and if the
// incident does not count one model's skipped updates.
bool IsAboutOtherModels(const v1::Incident& incident, const Tensor& tensor) {
  if (tensor.watch() == 0) return false;
  bool has_other_watch = false;
  for (const v1::Incident::Member& member : incident.members()) {
    if (member.process() != tensor.process()) continue;
    if (Contains(member.watches(), tensor.watch())) return false;
    has_other_watch |= !member.watches().empty();
  }
  const bool may_have_spread = AreNeighbours(tensor.step(), LatestTensor(incident).step()) ||
                               tensor.watched().fault() == v1::Watched::FAULT_BAD_FROM_START;
  return has_other_watch && (incident.skipped() > 0 || !may_have_spread);
}

}  // namespace

uint64_t ProcessOf(const v1::StreamHeader& stream) {
  if (stream.pid() == 0) return stream.stream_id();
  return StableHash(absl::StrCat(stream.host(), " ", stream.pid(), " ", stream.rank()));
}

uint64_t SeriesOf(const Tensor& tensor) {
  return tensor.has_watched() ? 0 : StableHash(tensor.name()) ^ (StableHash(tensor.subrun()) << 1U);
}

bool WentBadAlong(const v1::Incident& incident, const Tensor& tensor) {
  if (!incident.has_first()) return true;
  if (IsAboutOtherModels(incident, tensor)) return false;
  // A watch knows that this tensor was only handed a bad value, however slowly that has spread.
  if (tensor.has_watched() && !tensor.watched().made() && incident.first().has_watched())
    return true;
  if (const Tensor* other = CounterpartOf(incident, tensor)) {
    return !WasFiniteAtTwoStepsAfter(tensor, other->step()) &&
           !WasFiniteAtTwoStepsAfter(*other, tensor.step());
  }
  const Tensor& start = incident.has_relapse() ? incident.relapse() : incident.first();
  if (const uint64_t began = BeganInProcess(incident, tensor.process()); began != 0) {
    const bool came_long_before = start.process() == tensor.process() &&
                                  tensor.timing().order() != 0 &&
                                  start.timing().finite_after_order() >= tensor.timing().order();
    return tensor.timing().finite_after_order() < began && !came_long_before;
  }
  // NOLINTNEXTLINE(readability-suspicious-call-argument): it is asked both ways round
  return !StayedFiniteByTheClock(tensor, start) && !StayedFiniteByTheClock(start, tensor);
}

bool IsDivergence(const v1::Record& record) {
  const v1::Finding& finding = record.finding();
  return finding.harm() == v1::Finding::HARM_DAMAGE && !finding.inf_from_start() &&
         (finding.has_watched() || IsLossTag(record.tag()));
}

std::string FullName(const Tensor& tensor) {
  return tensor.subrun().empty() ? tensor.name() : tensor.subrun() + "/" + tensor.name();
}

void AddName(v1::Incident& incident, const Tensor& tensor, bool is_loss) {
  // A tensor that arrives late but went bad first is the cause, and not the spread.
  // A loss that only flaps is in order most of the time, so it accounts for no other tensor.
  if (incident.diverged() && !incident.flapping() && !RanBefore(tensor, incident.first())) return;
  std::string name = FullName(tensor);
  if (std::ranges::find(incident.names(), name) != incident.names().end()) return;
  incident.set_name_count(incident.name_count() + 1);
  if (is_loss) incident.set_loss_name_count(incident.name_count());
  if (incident.names_size() < (is_loss ? 2 * kMaxNames : kMaxNames))
    incident.add_names(std::move(name));
}

}  // namespace summaryd
