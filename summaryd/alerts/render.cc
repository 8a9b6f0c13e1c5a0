#include "summaryd/alerts/render.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/grouping.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/config/words.h"
#include "summaryd/events/records.h"

namespace summaryd {
namespace {

using v1::Incident;

constexpr int kValuesShown = 5;
constexpr int kFollowersShown = 4;

// Nothing is markup inside a code span, except the backtick that would end it.
std::string AsCode(std::string text) {
  std::ranges::replace(text, '`', '\'');
  return "`" + (text.empty() ? " " : text) + "`";
}

std::string Name(std::string_view name, Quoting quoting) {
  return quoting == Quoting::kPlain ? Quoted(name) : AsCode(Printable(name));
}

std::string Name(const Incident::Tensor& tensor, Quoting quoting) {
  if (tensor.has_watched())
    return DescribeSubject(tensor.name(), tensor.watched().subject(), quoting);
  return Name(tensor.name(), quoting) +
         (tensor.subrun().empty() ? "" : " of " + Name(tensor.subrun(), quoting));
}

std::string Prose(std::string text, Quoting quoting) {
  std::ranges::replace(text, '\n', ' ');
  text = Printable(text, 600);
  return quoting == Quoting::kPlain ? text : AsCode(text);
}

std::string OnRank(uint32_t rank) { return rank == 0 ? "" : absl::StrCat(" on rank ", rank); }

// Such as "3 NaN, 0 +Inf, 0 -Inf of 32, float16 [8, 4]".
std::string Contents(const Incident::Tensor& tensor) {
  const v1::Watched& watched = tensor.watched();
  const Counts counts = FromProto(tensor.counts());
  std::string text = Describe(counts);
  if (watched.uncounted()) {
    text = absl::StrCat("some", counts.nan > 0 ? " NaN" : "", counts.pos_inf > 0 ? " +Inf" : "",
                        counts.neg_inf > 0 ? " -Inf" : "");
    // A traced step may not know the size of its batch.
    if (std::ranges::count(watched.shape(), -1) == 0) absl::StrAppend(&text, " of ", counts.size);
  }
  std::string dtype = watched.dtype().substr(0, 30);
  std::erase_if(dtype, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; });
  if (dtype.empty()) return text;
  const auto& shape = watched.shape();
  return absl::StrCat(text, ", ", dtype, " [",
                      absl::StrJoin(shape.begin(), shape.begin() + std::min(shape.size(), 8), ", "),
                      "]");
}

std::string Lasting(double seconds) {
  const std::chrono::duration<double> bounded(seconds > 0 ? std::min(seconds, 1e9) : 0);
  return FormatDuration(std::chrono::round<Duration>(bounded));
}

std::string LastScalarsLine(const Incident& incident, Quoting quoting) {
  return "Last values: " +
         absl::StrJoin(
             incident.last_scalars(), ", ", [&](std::string* out, const Incident::Tensor& scalar) {
               absl::StrAppendFormat(out, "%s %.5g", Name(scalar, quoting), scalar.value());
             });
}

std::string DescribeShare(const Incident& incident) {
  const v1::Finding::Skips& share = incident.skip_share();
  return absl::StrFormat(
      "the watch keeps skipping updates: %d of the %d up to step %d (%d for NaN or Inf, %d for "
      "spikes)",
      TotalOf(share), share.of_updates(),
      incident.relapses() > 0 ? incident.relapse_step() : incident.step(), share.for_damage(),
      share.for_spikes());
}

std::string RecentLine(const Incident::Tensor& tensor) {
  const auto& all = tensor.recent();
  const auto begin = all.end() - std::min(all.size(), kValuesShown);
  const std::string values =
      absl::StrJoin(begin, all.end(), ", ", [](std::string* out, const v1::Sample& sample) {
        absl::StrAppendFormat(out, "%.5g", sample.value());
      });
  const int64_t last = all.rbegin()->step();
  return absl::StrFormat("Its %s: %s (%s)", RecentLabel(tensor), values,
                         begin->step() == last
                             ? absl::StrCat("step ", last)
                             : absl::StrCat("steps ", begin->step(), " to ", last));
}

std::string FollowersLine(const Incident& incident, Quoting quoting) {
  const int shown = std::min(kFollowersShown, incident.followed_size());
  std::string line = TiedWithFirst(incident) > 0 ? "With it, in no known order: " : "Then: ";
  for (int i = 0; i < shown; ++i) {
    const Incident::Tensor& tensor = incident.followed(i);
    absl::StrAppend(&line, i == 0 ? "" : ", ", Name(tensor, quoting), " at step ", tensor.step(),
                    OnRank(tensor.rank()));
  }
  if (std::cmp_greater(incident.followed_count(), shown)) {
    absl::StrAppend(&line, ", and ", incident.followed_count() - shown, " more");
  }
  return line;
}

}  // namespace

std::string Describe(const Incident::Tensor& tensor, Quoting quoting) {
  const std::string when = absl::StrCat(" at step ", tensor.step(), OnRank(tensor.rank()));
  if (tensor.has_value()) {
    return absl::StrFormat("%s %s %g%s, %s", Name(tensor, quoting),
                           tensor.counts().size() > 1 ? "reaches" : "is", tensor.value(), when,
                           Printable(tensor.complaint()));
  }
  const v1::Watched& watched = tensor.watched();
  return absl::StrCat(
      Name(tensor, quoting), " is not finite", when, " (", Contents(tensor), ")",
      watched.op().empty() ? "" : ", from " + Prose(watched.op().substr(0, 100), quoting),
      watched.source().empty() ? "" : " at " + Prose(watched.source(), quoting),
      watched.batch() == 0 ? "" : absl::StrCat(", in micro-batch ", watched.batch()),
      watched.facts().empty() ? "" : ": " + Prose(watched.facts(), quoting));
}

std::string DescribeSubject(const std::string& name, v1::Watched::Subject subject,
                            Quoting quoting) {
  constexpr std::array<const char*, v1::Watched::Subject_ARRAYSIZE> kWords = {
      "input ",           "a value in ", "the output of ",  "buffer ", "", "the gradient from ",
      "the gradient of ", "weight ",     "optimizer state "};
  return (v1::Watched::Subject_IsValid(subject) ? kWords[subject] : "") + Name(name, quoting);
}

std::string PhaseOf(const Incident::Tensor& tensor) {
  constexpr std::array<const char*, v1::Watched::Phase_ARRAYSIZE> kWords = {
      "summary", "input", "forward", "loss", "backward", "update"};
  return v1::Watched::Phase_IsValid(tensor.watched().phase()) ? kWords[tensor.watched().phase()]
                                                              : "unknown";
}

std::string Describe(const v1::Exit& exit, const std::string& when, Quoting quoting) {
  if (exit.kind() != v1::Exit::KIND_FAILED)
    return "the job died" + when + ", of a fatal signal or _exit()";
  if (IsStop(exit)) {
    return "the job stopped" + when + ", as a rule asked";
  }
  const std::string what =
      exit.message().empty() ? exit.type() : exit.type() + ": " + exit.message();
  return absl::StrCat("the job failed", when, what.empty() ? "" : " with " + Prose(what, quoting),
                      exit.source().empty() ? "" : " at " + Prose(exit.source(), quoting));
}

std::string RecentLabel(const Incident::Tensor& tensor) {
  if (tensor.watched().uncounted()) return "magnitudes before that";
  if (tensor.counts().size() > 1) return "largest magnitudes before that";
  return tensor.has_value() ? "values before that" : "last finite values";
}

const std::string& HostOf(const Incident& incident) {
  return incident.first().host().empty() ? incident.host() : incident.first().host();
}

uint32_t RankOf(const Incident& incident) {
  return incident.has_first() ? incident.first().rank() : incident.rank();
}

std::string RuleOf(const Incident& incident) {
  return incident.rule().empty() ? "default" : incident.rule();
}

std::string Timestamp(double unix_seconds) {
  const double within = unix_seconds > 0 ? std::min(unix_seconds, 253402300799.0) : 0;
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::UnixEpoch() + absl::Seconds(within),
                          absl::UTCTimeZone());
}

std::string Headline(const Incident& incident, Quoting quoting) {
  if (incident.reason() == Incident::REASON_SCALER) {
    return "the loss scaler keeps skipping steps, since " + Describe(incident.first(), quoting);
  }
  if (incident.has_skip_share()) return DescribeShare(incident);
  if (incident.reason() == Incident::REASON_STALLED) {
    return absl::StrCat(
        "training has stalled: every update from step ", incident.step(), " on was skipped",
        incident.first().has_watched() ? ", since " + Describe(incident.first(), quoting) : "");
  }
  if (incident.reason() == Incident::REASON_UNCHECKED) {
    const v1::Finding::Unchecked& report = incident.unchecked();
    // `what` may hold a module's name, so it is quoted like any other text from the job.
    return absl::StrCat("the watch failed, so ", Prose(report.what(), quoting),
                        report.why().empty() ? "" : " (" + Prose(report.why(), quoting) + ")");
  }
  if (incident.has_first()) {
    if (incident.ranks_size() < 2 && RankOf(incident) == 0)
      return Describe(incident.first(), quoting);
    return absl::StrCat(Describe(incident.first(), quoting), "; it began on rank ",
                        RankOf(incident), " of host ", Name(HostOf(incident), quoting));
  }
  const std::string when = absl::StrCat(" after step ", incident.step(), OnRank(incident.rank()));
  if (incident.reason() == Incident::REASON_QUIET) {
    return absl::StrCat("the job logged nothing for ", Lasting(incident.quiet_seconds()),
                        " after step ", incident.step());
  }
  if (incident.reason() == Incident::REASON_FINISHED) {
    return absl::StrCat(
        "the job finished at step ", incident.step(),
        incident.duration_seconds() > 0 ? ", after " + Lasting(incident.duration_seconds()) : "");
  }
  if (incident.has_exit()) return Describe(incident.exit(), when, quoting);
  return "host " + Name(incident.host(), quoting) + " fell silent" + when;
}

std::string Title(const Incident& incident, Quoting quoting) {
  const std::string run = Name(incident.run(), quoting);
  const char* bold = quoting == Quoting::kMarkdown ? "**" : "";
  if (incident.reason() == Incident::REASON_FINISHED)
    return absl::StrCat(bold, "Finished", bold, " run ", run, ": ", Headline(incident, quoting));
  if (incident.state() == Incident::STATE_RESOLVED &&
      incident.reason() == Incident::REASON_STALLED) {
    return absl::StrCat(
        bold, "Resolved", bold, " in run ", run,
        incident.has_skip_share() ? ": few updates are skipped now" : ": updates are made again");
  }
  if (incident.state() == Incident::STATE_RESOLVED) {
    return absl::StrCat(bold, "Resolved", bold, " in run ", run, ": healthy again after ",
                        incident.has_first() ? absl::StrCat(Name(incident.first(), quoting),
                                                            " went bad at step ", incident.step())
                                             : Headline(incident, quoting));
  }
  return absl::StrCat(
      bold, "ALERT (", WordOf(incident.severity()), ")", bold, " in run ", run, ": ",
      Headline(incident, quoting),
      incident.relapses() == 0 ? "" : absl::StrCat("; again at step ", incident.relapse_step()));
}

std::vector<std::string> Details(const Incident& incident, Quoting quoting) {
  std::vector<std::string> lines;
  if (incident.state() != Incident::STATE_RESOLVED) {
    lines.push_back(absl::StrCat(
        HostOf(incident).empty() ? "Rank " : "Host " + Name(HostOf(incident), quoting) + ", rank ",
        RankOf(incident),
        incident.ranks_size() < 2 ? ""
                                  : absl::StrCat("; ", incident.ranks_size(), " ranks have it"),
        incident.rule().empty() ? "" : "; rule " + Name(incident.rule(), quoting)));
    if (const v1::Watched& watched = incident.first().watched();
        watched.replay() > v1::Watched::REPLAY_REPRODUCED)
      lines.push_back("No op is named: " + Prose(watched.note(), quoting));
    if (!incident.first().recent().empty()) lines.push_back(RecentLine(incident.first()));
    if (!incident.last_scalars().empty()) lines.push_back(LastScalarsLine(incident, quoting));
    if (!incident.followed().empty()) lines.push_back(FollowersLine(incident, quoting));
    if (incident.followed_count() > kFollowersShown && incident.name_count() > 1)
      lines.push_back("Its tensors: " + NameLines(incident, 0, 700, 1, quoting).front());
    if (HasLaterExit(incident)) {
      lines.push_back("Then " + Describe(incident.exit(), "", quoting));
    } else if (!incident.stop_rule().empty()) {
      lines.push_back("Rule " + Name(incident.stop_rule(), quoting) + " asks the job to stop");
    }
  }
  if (incident.skipped() > 0)
    lines.push_back("The watch has skipped " + Plural(incident.skipped(), "update"));
  if (const std::string& evidence = WatchedOf(incident).evidence();
      !evidence.empty() && incident.state() != Incident::STATE_RESOLVED) {
    lines.push_back("The batch is in " + Prose(evidence, quoting));
  }
  if (!incident.link().empty()) lines.push_back("TensorBoard: " + Printable(incident.link(), 900));
  lines.push_back("More: " + Prose(absl::StrCat("summaryd explain ", incident.id(),
                                                incident.explain_flags().empty() ? "" : " ",
                                                incident.explain_flags()),
                                   quoting));
  return lines;
}

std::vector<std::string> NameLines(const Incident& incident, uint64_t told, size_t line_bytes,
                                   size_t max_lines, Quoting quoting) {
  uint64_t left = incident.name_count() - std::min(told, incident.name_count());
  const auto untold =
      incident.names().begin() +
      std::min({told, uint64_t{kMaxNames}, static_cast<uint64_t>(incident.names_size())});
  std::vector<std::string> names;
  std::copy_if(untold, incident.names().end(), std::back_inserter(names), IsLossTag);
  std::remove_copy_if(untold, incident.names().end(), std::back_inserter(names), IsLossTag);
  std::vector<std::string> lines(1);
  for (const std::string& name : names) {
    if (lines.back().size() > line_bytes && lines.size() == max_lines) break;
    if (lines.back().size() > line_bytes) lines.emplace_back();
    absl::StrAppend(&lines.back(), lines.back().empty() ? "" : ", ", Name(name, quoting));
    left -= std::min<uint64_t>(left, 1);
  }
  if (left > 0) absl::StrAppend(&lines.back(), lines.back().empty() ? "" : ", and ", left, " more");
  return lines;
}

std::string AlertLine(const Incident& incident) {
  return absl::StrFormat("%s [incident %s]", Title(incident), Printable(incident.id()));
}

std::string AlertMarkdown(const Incident& incident) {
  std::vector<std::string> lines = Details(incident, Quoting::kMarkdown);
  std::erase_if(lines, [](const std::string& line) { return line.starts_with("TensorBoard"); });
  return Title(incident, Quoting::kMarkdown) + "\n\n- " + absl::StrJoin(lines, "\n- ");
}

std::string StopLine(const Incident& incident) {
  return absl::StrFormat("rule %s stops this job over incident %s: %s",
                         Quoted(incident.stop_rule()), Printable(incident.id()),
                         Headline(incident));
}

}  // namespace summaryd
