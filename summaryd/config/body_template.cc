#include "summaryd/config/body_template.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "runtime/base/status.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

absl::StatusOr<std::string> Fill(std::string_view body, const BodyValues& values) {
  const std::vector<std::string_view> names = {"text", "title", "message", "event",    "id",
                                               "run",  "rule",  "reason",  "severity", "state",
                                               "host", "link",  "job",     "step"};
  const std::vector<std::string> texts = {values.text,     values.title,
                                          values.message,  values.event,
                                          values.id,       values.run,
                                          values.rule,     values.reason,
                                          values.severity, values.state,
                                          values.host,     values.link,
                                          values.job,      absl::StrCat(values.step)};
  std::string filled;
  for (size_t start = 0; (start = body.find("{{")) != std::string_view::npos;) {
    const size_t end = body.find("}}", start);
    if (end == std::string_view::npos) return Invalid("body has a {{ with no }}");
    SUMMARYD_ASSIGN_OR_RETURN(
        const int index, ParseKeyword(body.substr(start + 2, std::min<size_t>(end - start - 2, 20)),
                                      names, "name in body"));
    const std::string quoted =
        nlohmann::json(texts[index])
            .dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
    filled.append(body.substr(0, start)).append(quoted, 1, quoted.size() - 2);
    body.remove_prefix(end + 2);
  }
  return filled.append(body);
}

}  // namespace

absl::Status CheckBody(std::string_view body) {
  // It is JSON only within a string, and not after a backslash or inside an escape.
  const std::string text = "x";
  const BodyValues sample = {.text = text,
                             .title = text,
                             .message = text,
                             .event = text,
                             .id = text,
                             .run = text,
                             .rule = text,
                             .reason = text,
                             .severity = text,
                             .state = text,
                             .host = text,
                             .link = text,
                             .job = text,
                             .step = -1};
  SUMMARYD_ASSIGN_OR_RETURN(const std::string filled, Fill(body, sample));
  if (nlohmann::json::accept(filled)) return absl::OkStatus();
  return Invalid(R"(body must be JSON with each text inside quotes, as in '{"text": "{{text}}"}')");
}

std::string FillBody(std::string_view body, const BodyValues& values) {
  return Fill(body, values).value_or("");
}

}  // namespace summaryd
