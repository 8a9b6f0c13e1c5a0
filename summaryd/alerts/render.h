// Incidents in words.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// How users' text is quoted, so that it is not taken for markup and stays on its line.
enum class Quoting : uint8_t { kPlain, kMarkdown };

// What went wrong first.
std::string Headline(const v1::Incident& incident, Quoting quoting = Quoting::kPlain);
// The headline, for programs. A job's own alert has its text as it was given.
std::string MessageText(const v1::Incident& incident);
// Severity, run and headline.
std::string Title(const v1::Incident& incident, Quoting quoting = Quoting::kPlain);
// The lines that follow the title in a message: where, the last values, what followed, the link.
std::vector<std::string> Details(const v1::Incident& incident, Quoting quoting = Quoting::kPlain);
// The last of those lines, with the `explain` command.
std::string MoreLine(const v1::Incident& incident, Quoting quoting = Quoting::kPlain);
// Such as " (job 4711)", for a title that stands alone. Empty if the job has no scheduler.
std::string JobSuffix(const v1::Incident& incident, Quoting quoting = Quoting::kPlain);

// The title and the `explain` command, for stderr and logs. The title is cut so that both fit in a
// notice.
std::string AlertLine(const v1::Incident& incident);
// The incident's `names` after its first `told`, losses first, in lines of about `line_bytes`. The
// last line counts those that do not fit in `max_lines`.
std::vector<std::string> NameLines(const v1::Incident& incident, uint64_t told, size_t line_bytes,
                                   size_t max_lines, Quoting quoting = Quoting::kPlain);

// For TensorBoard's Text tab.
std::string AlertMarkdown(const v1::Incident& incident);
// What a job that is asked to end is told.
std::string StopLine(const v1::Incident& incident);

std::string Describe(const v1::Incident::Tensor& tensor, Quoting quoting = Quoting::kPlain);
// `when` follows the verb, as in " after step 5".
std::string Describe(const v1::Exit& exit, const std::string& when = "",
                     Quoting quoting = Quoting::kPlain);
// Such as "SIGTERM".
std::string SignalName(uint32_t number);
// Such as `the output of "fc"`.
std::string DescribeSubject(const std::string& name, v1::Watched::Subject subject,
                            Quoting quoting = Quoting::kPlain);
// Such as "forward".
std::string PhaseOf(const v1::Incident::Tensor& tensor);
// Such as "/src/model.py:41 in forward".
std::string Describe(const v1::Watched::Frame& frame);
// What Tensor.recent holds, such as "last finite values".
std::string RecentLabel(const v1::Incident::Tensor& tensor);

// The host and rank of the first tensor, or else of the stream that opened the incident.
// The host is empty if the incident names no rank.
std::string HostOf(const v1::Incident& incident);
uint32_t RankOf(const v1::Incident& incident);
std::string RuleOf(const v1::Incident& incident);

// RFC 3339, in UTC.
std::string Timestamp(double unix_seconds);

}  // namespace summaryd
