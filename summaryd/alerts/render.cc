#include "summaryd/alerts/render.h"

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "runtime/base/terminal.h"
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
// A notice on its way to the trainer's stderr is cut at 990 bytes. Printable() may add a few.
constexpr size_t kMaxLineBytes = 980;
constexpr size_t kMaxFlagsBytes = 560;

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

std::string Prose(std::string text, Quoting quoting, size_t max_bytes = 600) {
  std::ranges::replace(text, '\n', ' ');
  text = Printable(text, max_bytes);
  return quoting == Quoting::kPlain ? text : AsCode(text);
}

std::string OnRank(uint32_t rank) { return rank == 0 ? "" : absl::StrCat(" on rank ", rank); }

// Such as " at model.py:41". The folder stays only where the file's name says nothing.
std::string AtSource(const std::string& source, Quoting quoting) {
  if (source.empty()) return "";
  size_t slash = source.rfind('/');
  if (slash != std::string::npos && slash > 0 && source.substr(slash).starts_with("/__"))
    slash = source.rfind('/', slash - 1);
  return " at " + Prose(slash == std::string::npos ? source : source.substr(slash + 1), quoting);
}

// Such as "3 NaN of 32 (float16 [8, 4])".
std::string Contents(const Incident::Tensor& tensor) {
  const v1::Watched& watched = tensor.watched();
  const Counts counts = FromProto(tensor.counts());
  std::string text = watched.uncounted() ? "some " + DescribeKinds(counts) : Describe(counts);
  std::string dtype = watched.dtype().substr(0, 30);
  std::erase_if(dtype, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; });
  if (dtype.empty()) return text;
  const auto& shape = watched.shape();
  return absl::StrCat(text, " (", dtype, " [",
                      absl::StrJoin(shape.begin(), shape.begin() + std::min(shape.size(), 8), ", "),
                      "])");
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

// `in_run` goes before the step, as in ` in run "a"`.
std::string DescribeTensor(const Incident::Tensor& tensor, const std::string& in_run,
                           Quoting quoting) {
  const std::string name = Name(tensor, quoting);
  const std::string when = absl::StrCat(in_run, " at step ", tensor.step(), OnRank(tensor.rank()));
  if (tensor.has_value()) {
    return absl::StrFormat("%s %s %g%s, %s", name, tensor.counts().size() > 1 ? "reaches" : "is",
                           tensor.value(), when, Printable(tensor.complaint()));
  }
  const v1::Watched& watched = tensor.watched();
  const std::string at = AtSource(watched.source(), quoting);
  const bool came_in = AnswerOf(watched) == Answer::kCameIn;
  const std::string where = absl::StrCat(
      DescribeKinds(FromProto(tensor.counts())), when,
      watched.evaluating() ? ", in an evaluation or inference call" : "",
      watched.op().empty() ? "" : ", from " + Prose(watched.op(), quoting, 100), came_in ? "" : at,
      watched.batch() == 0 ? "" : absl::StrCat(", in micro-batch ", watched.batch()));
  const std::string more = absl::StrCat(
      watched.has_sample() ? absl::StrCat(", first in sample ", watched.sample(), " of the batch")
                           : "",
      watched.facts().empty() ? "" : "; " + Prose(watched.facts(), quoting),
      came_in && !at.empty() ? "; first read" + at : "");
  if (tensor.counts().size() == 1) return absl::StrCat(name, " is ", where, more);
  return absl::StrCat(where, ": ", name, " has ", Contents(tensor), more);
}

// The headline of an incident that is about a value.
std::string DescribeFirst(const Incident& incident, const std::string& in_run, Quoting quoting) {
  std::string text = DescribeTensor(incident.first(), in_run, quoting);
  if (incident.ranks_size() < 2 && RankOf(incident) == 0) return text;
  if (IsTied(incident)) return text + "; it showed on several ranks at once";
  return absl::StrCat(text, "; it began on rank ", RankOf(incident), " of host ",
                      Name(HostOf(incident), quoting));
}

bool IsAboutAValue(const Incident& incident) {
  return incident.has_first() && (incident.reason() == Incident::REASON_NONFINITE ||
                                  incident.reason() == Incident::REASON_BOUND ||
                                  incident.reason() == Incident::REASON_SPIKE);
}

std::string DescribeQuiet(const Incident& incident, Quoting quoting) {
  const std::string tags =
      absl::StrJoin(incident.quiet_tags(), ", ",
                    [](std::string* out, const std::string& glob) { out->append(Quoted(glob)); });
  // A job of one process has no rank to speak of.
  const bool is_behind =
      !incident.names_no_rank() && (incident.rank() > 0 || !incident.ranks().empty());
  return absl::StrCat("the job logged nothing",
                      tags.empty() ? "" : " under " + Prose(tags, quoting, 300), " for ",
                      Lasting(incident.quiet_seconds()), " after step ", incident.step(),
                      is_behind ? absl::StrCat("; rank ", incident.rank(), " is behind") : "");
}

std::string DescribeFinish(const Incident& incident, Quoting quoting) {
  std::string text = absl::StrCat(
      "the job finished at step ", incident.step(),
      incident.duration_seconds() > 0 ? ", after " + Lasting(incident.duration_seconds()) : "");
  if (incident.still_firing().empty()) return text;
  return absl::StrCat(
      text, ", with ", incident.still_firing_size() == 1 ? "an incident" : "incidents",
      " still firing: ", Prose(absl::StrJoin(incident.still_firing(), "; "), quoting, 1000));
}

// What follows the run in the title of an incident that has resolved.
std::string DescribeRecovery(const Incident& incident, Quoting quoting) {
  if (incident.reason() == Incident::REASON_STALLED)
    return incident.has_skip_share() ? "few updates are skipped now" : "updates are made again";
  if (!incident.resumed_on().empty()) return Headline(incident, quoting);
  if (!incident.has_first()) return "healthy again after " + Headline(incident, quoting);
  return absl::StrCat("healthy again after ", Name(incident.first(), quoting), " went bad at step ",
                      incident.step());
}

// Such as `Host "node1", rank 0; job 4711`. Empty if there is nothing to say.
std::string PlaceLine(const Incident& incident, Quoting quoting) {
  const bool is_resolved = incident.state() == Incident::STATE_RESOLVED;
  std::vector<std::string> parts;
  if (!is_resolved && !incident.names_no_rank() && !IsTied(incident)) {
    const std::string host = HostOf(incident);
    parts.push_back(absl::StrCat(host.empty() ? "" : "host " + Name(host, quoting) + ", ", "rank ",
                                 RankOf(incident)));
    if (incident.ranks_size() > 1)
      parts.push_back(absl::StrCat(incident.ranks_size(), " ranks have it"));
  }
  if (!incident.scheduler_job().empty())
    parts.push_back("job " + Prose(incident.scheduler_job(), quoting, 100));
  if (!is_resolved && !incident.rule().empty())
    parts.push_back("rule " + Name(incident.rule(), quoting));
  std::string line = absl::StrJoin(parts, "; ");
  if (!line.empty()) line[0] = absl::ascii_toupper(line[0]);
  return line;
}

std::string ExplainCommand(const Incident& incident) {
  // Flags that had to be cut or escaped would name another folder, so they are left out.
  const std::string& flags = incident.explain_flags();
  const bool has_flags = !flags.empty() && Printable(flags, kMaxFlagsBytes) == flags;
  return "summaryd explain " + Printable(incident.id(), kIncidentIdDigits) +
         (has_flags ? " " + flags : "");
}

}  // namespace

std::string Describe(const Incident::Tensor& tensor, Quoting quoting) {
  return DescribeTensor(tensor, "", quoting);
}

std::string DescribeSubject(const std::string& name, v1::Watched::Subject subject,
                            Quoting quoting) {
  constexpr std::array<const char*, v1::Watched::Subject_ARRAYSIZE> kWords = {
      "input ",           "a value in ", "the output of ",  "buffer ", "", "the gradient from ",
      "the gradient of ", "weight ",     "optimizer state "};
  return (v1::Watched::Subject_IsValid(subject) ? kWords[subject] : "") + Name(name, quoting);
}

std::string Describe(const v1::Watched::Frame& frame) {
  return absl::StrCat(frame.path(), ":", frame.line(), frame.function().empty() ? "" : " in ",
                      frame.function());
}

std::string PhaseOf(const Incident::Tensor& tensor) {
  constexpr std::array<const char*, v1::Watched::Phase_ARRAYSIZE> kWords = {
      "summary", "input", "forward", "loss", "backward", "update"};
  return v1::Watched::Phase_IsValid(tensor.watched().phase()) ? kWords[tensor.watched().phase()]
                                                              : "unknown";
}

std::string Describe(const v1::Exit& exit, const std::string& when, Quoting quoting) {
  if (IsStop(exit)) return "the job stopped" + when + ", as a rule asked";
  if (exit.notice_signal() != 0) {
    return "the job was preempted or cancelled" + when + ", by " + SignalName(exit.notice_signal());
  }
  if (exit.follows_peer() && !exit.out_of_memory())
    return "the launcher ended the job" + when + ", since another rank had ended";
  if (exit.kind() != v1::Exit::KIND_FAILED) {
    return "the job died" + when +
           (exit.out_of_memory() ? ", out of memory" : ", of a fatal signal or _exit()");
  }
  const std::string what =
      exit.message().empty() ? exit.type() : exit.type() + ": " + exit.message();
  return absl::StrCat("the job failed", when, exit.out_of_memory() ? ", out of memory" : "",
                      exit.out_of_memory() && !what.empty() ? "," : "",
                      what.empty() ? "" : " with " + Prose(what, quoting),
                      AtSource(exit.source(), quoting));
}

std::string SignalName(uint32_t number) {
  switch (number) {
    case SIGHUP: return "SIGHUP";
    case SIGINT: return "SIGINT";
    case SIGQUIT: return "SIGQUIT";
    case SIGUSR1: return "SIGUSR1";
    case SIGUSR2: return "SIGUSR2";
    case SIGALRM: return "SIGALRM";
    case SIGTERM: return "SIGTERM";
    case SIGURG: return "SIGURG";
    case SIGXCPU: return "SIGXCPU";
    default: return absl::StrCat("signal ", number);
  }
}

std::string RecentLabel(const Incident::Tensor& tensor) {
  if (tensor.watched().uncounted()) return "magnitudes before that";
  if (tensor.counts().size() > 1) return "largest magnitudes before that";
  return tensor.has_value() ? "values before that" : "last finite values";
}

std::string HostOf(const Incident& incident) {
  if (incident.names_no_rank()) return "";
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
  if (incident.reason() == Incident::REASON_CUSTOM)
    return Prose(incident.custom_text(), quoting, 1000);
  if (incident.reason() == Incident::REASON_SCALER) {
    return "the loss scaler keeps skipping steps; first, " + Describe(incident.first(), quoting);
  }
  if (incident.has_skip_share()) return DescribeShare(incident);
  if (incident.reason() == Incident::REASON_STALLED) {
    return absl::StrCat(
        "training has stalled: every update from step ", incident.step(), " on was skipped",
        incident.first().has_watched() ? "; first, " + Describe(incident.first(), quoting) : "");
  }
  if (incident.reason() == Incident::REASON_UNCHECKED) {
    const v1::Finding::Unchecked& report = incident.unchecked();
    // `what` may hold a module's name, so it is quoted like any other text from the job.
    return absl::StrCat("the watch failed, so ", Prose(report.what(), quoting),
                        report.why().empty() ? "" : " (" + Prose(report.why(), quoting) + ")");
  }
  if (incident.has_first()) return DescribeFirst(incident, "", quoting);
  if (incident.reason() == Incident::REASON_QUIET) return DescribeQuiet(incident, quoting);
  if (incident.reason() == Incident::REASON_FINISHED) return DescribeFinish(incident, quoting);
  const std::string when = absl::StrCat(" after step ", incident.step(), OnRank(incident.rank()));
  if (incident.has_exit()) return Describe(incident.exit(), when, quoting);
  return absl::StrCat("host ", Name(incident.host(), quoting), " fell silent", when,
                      incident.resumed_on().empty() ? ""
                                                    : "; the job has resumed on host " +
                                                          Name(incident.resumed_on(), quoting));
}

std::string MessageText(const Incident& incident) {
  return incident.reason() == Incident::REASON_CUSTOM ? incident.custom_text() : Headline(incident);
}

std::string Title(const Incident& incident, Quoting quoting) {
  const std::string run = Name(incident.run(), quoting);
  const char* bold = quoting == Quoting::kMarkdown ? "**" : "";
  if (incident.reason() == Incident::REASON_FINISHED)
    return absl::StrCat(bold, "Finished", bold, " run ", run, ": ", Headline(incident, quoting));
  const std::string in_run = " in run " + run;
  if (incident.state() == Incident::STATE_RESOLVED)
    return absl::StrCat(bold, "Resolved", bold, in_run, ": ", DescribeRecovery(incident, quoting));
  std::string title = absl::StrCat(bold, "ALERT (", WordOf(incident.severity()), ")", bold);
  if (IsAboutAValue(incident)) {
    absl::StrAppend(&title, ": ", DescribeFirst(incident, in_run, quoting));
  } else if (incident.reason() == Incident::REASON_CUSTOM) {
    absl::StrAppend(&title, in_run, " at step ", incident.step(), OnRank(incident.rank()), ": ",
                    Headline(incident, quoting));
  } else {
    absl::StrAppend(&title, in_run, ": ", Headline(incident, quoting));
  }
  if (incident.relapses() > 0) absl::StrAppend(&title, "; again at step ", incident.relapse_step());
  return title;
}

std::string JobSuffix(const Incident& incident, Quoting quoting) {
  const std::string& job = incident.scheduler_job();
  return job.empty() ? "" : " (job " + Prose(job, quoting, 100) + ")";
}

std::string MoreLine(const Incident& incident, Quoting quoting) {
  return "More: " + Prose(ExplainCommand(incident), quoting);
}

std::vector<std::string> Details(const Incident& incident, Quoting quoting) {
  std::vector<std::string> lines;
  if (std::string place = PlaceLine(incident, quoting); !place.empty())
    lines.push_back(std::move(place));
  if (incident.state() != Incident::STATE_RESOLVED) {
    if (const v1::Watched& watched = incident.first().watched();
        watched.replay() > v1::Watched::REPLAY_REPRODUCED && !watched.note().empty())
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
  lines.push_back(MoreLine(incident, quoting));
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
  const std::string end =
      JobSuffix(incident) + std::string(kBeforeCommand) + ExplainCommand(incident);
  std::string title = Printable(Title(incident), kMaxLineBytes - end.size());
  if (title.ends_with('.') && incident.scheduler_job().empty()) title.pop_back();
  return title + end;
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
