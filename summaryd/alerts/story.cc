#include "summaryd/alerts/story.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/base/text.h"
#include "summaryd/alerts/incident.h"
#include "summaryd/alerts/remedies.h"
#include "summaryd/alerts/render.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

using Lines = std::vector<std::string>;
using v1::Incident;

constexpr size_t kMaxRelated = 10;
constexpr size_t kMaxFollowed = 8;

const char* FirstHeading(const Incident& incident) {
  if (incident.reason() == Incident::REASON_CUSTOM) return "What the job said";
  if (incident.reason() == Incident::REASON_FINISHED ||
      incident.reason() == Incident::REASON_PREEMPTED)
    return "The end";
  return TiedWithFirst(incident) == 0 ? "What went first" : "What went bad, in no known order";
}

const char* AnswerLine(const v1::Watched& watched) {
  switch (AnswerOf(watched)) {
    case Answer::kMadeHere: return "made here: this op was seen to make the value";
    case Answer::kCameIn: return "came in here: the value was there before the step read it";
    default: return "not seen: the value first showed here, and what made it is not known";
  }
}

Lines StackLines(const v1::Watched& watched) {
  Lines lines;
  for (const v1::Watched::Frame& frame : watched.stack()) {
    const bool is_source = watched.source() == absl::StrCat(frame.path(), ":", frame.line());
    lines.push_back((is_source ? "> " : "  ") + Printable(Describe(frame), 1000));
  }
  return lines;
}

Lines WhatWentFirst(const Incident& incident) {
  const v1::Watched& watched = WatchedOf(incident);
  Lines lines = {Printable(MessageText(incident), 20'000)};
  // The headline has only the file's name.
  const std::string& source = incident.has_first() ? watched.source() : incident.exit().source();
  if (source.find('/') != std::string::npos) lines.push_back("at " + Printable(source, 1000));
  if (!watched.code().empty()) lines.push_back("    " + Printable(watched.code(), 300));
  if (HasAnswer(incident)) lines.emplace_back(AnswerLine(watched));
  lines.push_back(absl::StrCat(
      Timestamp(incident.opened_unix_seconds()),
      incident.names_no_rank() || IsTied(incident)
          ? ""
          : absl::StrFormat(", on host %s, rank %d", Quoted(HostOf(incident)), RankOf(incident)),
      incident.first().has_watched() ? ", in phase " + PhaseOf(incident.first()) : "",
      JobSuffix(incident)));
  if (!watched.evidence().empty()) {
    lines.push_back("the batch and the RNG state are on that host, in " +
                    Printable(watched.evidence(), 1000));
  }
  return lines;
}

Lines Growths(const v1::Watched& watched) {
  Lines lines;
  for (const v1::Watched::Growth& growth : watched.lead_up()) {
    if (growth.recent().empty()) continue;
    lines.push_back(
        absl::StrFormat("%s, steps %d to %d:", DescribeSubject(growth.name(), growth.subject()),
                        growth.recent(0).step(), growth.recent().rbegin()->step()));
    lines.emplace_back();
    for (const v1::Sample& sample : growth.recent())
      absl::StrAppendFormat(&lines.back(), "  %.3g", sample.value());
  }
  return lines;
}

Lines LeadUp(const Incident::Tensor& tensor) {
  Lines lines;
  for (const v1::Sample& sample : tensor.recent()) {
    lines.push_back(absl::StrFormat("step %-8d %.6g", sample.step(), sample.value()));
  }
  return lines;
}

Lines LastScalarLines(const Incident& incident) {
  Lines lines;
  for (const Incident::Tensor& scalar : incident.last_scalars())
    lines.push_back(absl::StrFormat("%s is %.6g at step %d", Quoted(scalar.name()), scalar.value(),
                                    scalar.step()));
  return lines;
}

Lines WhatFollowed(const Incident& incident) {
  Lines lines;
  for (const Incident::Tensor& tensor : incident.followed()) {
    // The loss ends the chain, so it is shown however far down it is.
    if (lines.size() >= kMaxFollowed && tensor.watched().subject() != v1::Watched::SUBJECT_LOSS)
      continue;
    const bool is_output = tensor.watched().subject() == v1::Watched::SUBJECT_OUTPUT;
    const char* role = tensor.watched().made() ? "; made here" : "; passed on";
    lines.push_back(Describe(tensor) + (is_output ? role : ""));
    if (const std::string& batch = tensor.watched().evidence();
        tensor.has_value() && !batch.empty())
      lines.back() += "; the batch is in " + Printable(batch, 1000);
  }
  if (incident.followed_count() > lines.size())
    lines.push_back(Plural(incident.followed_count() - lines.size(), "more tensor"));
  if (incident.skipped() > 0)
    lines.push_back("the watch skipped " + Plural(incident.skipped(), "update"));
  if (incident.relapses() > 0) {
    lines.push_back(absl::StrFormat("it resolved and came back %s, last at step %d",
                                    Plural(incident.relapses(), "time"), incident.relapse_step()));
  }
  if (!incident.stop_rule().empty()) {
    lines.push_back("rule " + Quoted(incident.stop_rule()) + " asked the job to stop");
  }
  if (HasLaterExit(incident)) {
    lines.push_back(Describe(incident.exit()));
    if (const std::string& source = incident.exit().source(); source.find('/') != std::string::npos)
      lines.push_back("  at " + Printable(source, 1000));
  }
  if (incident.state() == Incident::STATE_RESOLVED) {
    const double at = incident.resolved_unix_seconds();
    lines.push_back(at > 0 ? "it resolved at " + Timestamp(at) : "it resolved");
  } else if (incident.state() == Incident::STATE_FIRING) {
    lines.emplace_back("it is still firing");
  } else if (!incident.has_exit() && incident.reason() != Incident::REASON_FINISHED &&
             incident.reason() != Incident::REASON_CUSTOM) {
    lines.emplace_back("the job ended while it fired");
  }
  return lines;
}

std::string Outcome(const Incident::Delivery& delivery) {
  const std::string error = Printable(delivery.error(), 400);
  if (delivery.pending()) return error.empty() ? "waiting" : "to be tried again: " + error;
  if (!error.empty()) return "failed: " + error;
  if (delivery.severity() == Incident::SEVERITY_UNSPECIFIED) return "not told";
  return absl::StrCat("told ", delivery.resolved() ? "that it resolved " : "", "at ",
                      Timestamp(delivery.told_unix_seconds()));
}

Lines Notifications(const Incident& incident) {
  Lines lines;
  // A job's receiver may have the same name as one of its daemon's.
  const bool has_daemons =
      !std::ranges::all_of(incident.deliveries(), &Incident::Delivery::embedded);
  for (const Incident::Delivery& delivery : incident.deliveries()) {
    lines.push_back(absl::StrCat(Printable(delivery.receiver()),
                                 has_daemons && delivery.embedded() ? " (the job's own)" : "", ": ",
                                 Outcome(delivery)));
  }
  if (!incident.silenced_by().empty()) {
    lines.push_back("held back by silence " + Printable(incident.silenced_by()));
  } else if (incident.historic()) {
    lines.emplace_back("none: it was over before summaryd was attached");
  } else if (lines.empty()) {
    lines.emplace_back(incident.severity() < Incident::SEVERITY_WARNING &&
                               incident.reason() != Incident::REASON_FINISHED
                           ? "none: info is only recorded"
                           : "none: no receiver was set up for it");
  }
  return lines;
}

Lines Related(const Incident& incident, std::span<const Incident> others) {
  Lines lines;
  for (const Incident& other : others) {
    if (other.id() == incident.id() || other.job_id() != incident.job_id() ||
        other.run() != incident.run()) {
      continue;
    }
    const bool before = other.opened_unix_seconds() < incident.opened_unix_seconds();
    if (lines.size() == kMaxRelated && !before) break;
    if (lines.size() == kMaxRelated) lines.erase(lines.begin());
    lines.push_back(absl::StrFormat("%s, %s (%s): %s", before ? "before" : "after",
                                    Printable(other.id()), WordOf(other.severity()),
                                    Headline(other)));
  }
  return lines;
}

}  // namespace

std::string Story(const Incident& incident, std::span<const Incident> others) {
  std::string story = absl::StrFormat("Incident %s in run %s\n%s, %s, %s; rule %s\n",
                                      Printable(incident.id()), Quoted(incident.run()),
                                      WordOf(incident.severity()), WordOf(incident.reason()),
                                      WordOf(incident.state()), Quoted(RuleOf(incident)));
  const auto section = [&](const std::string& heading, const Lines& lines) {
    if (!lines.empty()) absl::StrAppend(&story, "\n", heading, "\n");
    for (const std::string& line : lines) absl::StrAppend(&story, "  ", line, "\n");
  };
  const bool has_order = TiedWithFirst(incident) == 0;
  section(FirstHeading(incident), WhatWentFirst(incident));
  section("Its stack, innermost last", StackLines(WatchedOf(incident)));
  section("Last values", LastScalarLines(incident));
  section("What usually helps", Remedies(incident));
  section("Its " + RecentLabel(incident.first()), LeadUp(incident.first()));
  section("What had grown the most, by magnitude", Growths(WatchedOf(incident)));
  section(has_order ? "What followed" : "With it and after it", WhatFollowed(incident));
  section("Other incidents of this job", Related(incident, others));
  section("Notifications", Notifications(incident));
  if (!incident.link().empty()) section("TensorBoard", {Printable(incident.link(), 900)});
  return story;
}

}  // namespace summaryd
