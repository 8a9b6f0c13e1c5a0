#include "summaryd/config/words.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

using std::string_view_literals::operator""sv;

std::string Lower(std::string_view text) { return absl::AsciiStrToLower(std::string(text)); }

std::string At(Keywords words, int place) {
  return place >= 0 && place < std::ssize(words) ? std::string(words[place]) : "unknown";
}

// Counts a swap of neighbours as one edit, since that is the commonest slip.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    cost[i][0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

struct Unit {
  // The names have a space on both sides. The first is the one that is printed.
  std::string_view names;
  double seconds;
};
constexpr std::array<Unit, 6> kUnits = {{
    {.names = " w week weeks ", .seconds = 7 * 86400},
    {.names = " d day days ", .seconds = 86400},
    {.names = " h hr hrs hour hours ", .seconds = 3600},
    {.names = " m min mins minute minutes ", .seconds = 60},
    {.names = " s sec secs second seconds ", .seconds = 1},
    {.names = " ms msec millisecond milliseconds ", .seconds = 1e-3},
}};
constexpr double kMaxSeconds = 10 * 365 * 86400.0;

std::string_view TakeAny(std::string_view& text, std::string_view characters) {
  const std::string_view taken = text.substr(0, text.find_first_not_of(characters));
  text.remove_prefix(taken.size());
  return taken;
}

size_t NextCharacter(std::string_view text, size_t at) {
  do {
    ++at;
  } while (at < text.size() && (static_cast<uint8_t>(text[at]) & 0xC0U) == 0x80);
  return at;
}

}  // namespace

Keywords ReasonWords() {
  static constexpr std::array kWords = {
      "nonfinite"sv, "failed"sv,  "died"sv,     "lost"sv,      "scaler"sv,    "bound"sv, "spike"sv,
      "quiet"sv,     "stalled"sv, "finished"sv, "unchecked"sv, "preempted"sv, "custom"sv};
  static_assert(kWords.size() == v1::Incident::Reason_ARRAYSIZE);
  return kWords;
}

Keywords SeverityWords() {
  static constexpr std::array kWords = {"ignore"sv, "info"sv, "warning"sv, "critical"sv};
  return kWords;
}

Keywords StateWords() {
  static constexpr std::array kWords = {"firing"sv, "resolved"sv, "ended"sv};
  return kWords;
}

Keywords ReceiverTypeWords() {
  static constexpr std::array kWords = {"webhook"sv,      "slack"sv, "discord"sv, "pagerduty"sv,
                                        "alertmanager"sv, "email"sv, "command"sv};
  return kWords;
}

std::string WordOf(Reason reason) { return At(ReasonWords(), reason); }
std::string WordOf(Severity severity) { return At(SeverityWords(), severity); }
std::string WordOf(v1::Incident::State state) { return At(StateWords(), state); }
std::string WordOf(Receiver::Type type) { return At(ReceiverTypeWords(), static_cast<int>(type)); }

absl::StatusOr<int> ParseKeyword(std::string_view word, Keywords known, std::string_view what) {
  const std::string plain = Lower(std::string(absl::StripAsciiWhitespace(std::string(word))));
  const auto found = std::ranges::find(known, plain);
  if (found != known.end()) return static_cast<int>(found - known.begin());
  return Invalid("unknown %s %s; %s", what, Quoted(word), Suggest(word, known));
}

std::string Suggest(std::string_view word, Keywords known) {
  if (known.empty()) return "there are none";
  const std::string typed = Lower(word.substr(0, 100));
  const auto distance = [&](std::string_view other) {
    const std::string candidate = Lower(other.substr(0, 100));
    const bool begun = std::min(typed.size(), candidate.size()) >= 3 &&
                       (candidate.starts_with(typed) || typed.starts_with(candidate));
    return std::min<size_t>(EditDistance(typed, candidate), begun ? 2 : SIZE_MAX);
  };
  const std::string_view nearest = *std::ranges::min_element(known, {}, distance);
  if (distance(nearest) <= std::clamp<size_t>(std::max(typed.size(), nearest.size()) / 3, 1, 3)) {
    return "did you mean " + Quoted(nearest) + "?";
  }
  std::string list;
  for (const std::string_view other : known) {
    absl::StrAppend(&list, list.empty() ? "the choices are " : ", ", Printable(other));
  }
  return list;
}

absl::StatusOr<Duration> ParseDuration(std::string_view text) {
  const std::string lower = Lower(text);
  std::string_view rest = lower;
  TakeAny(rest, " ");
  if (rest == "0") return Duration();
  double seconds = 0;
  do {
    const std::string_view digits = TakeAny(rest, "0123456789.");
    TakeAny(rest, " ");
    const std::string name = absl::StrFormat(" %s ", TakeAny(rest, "abcdefghijklmnopqrstuvwxyz"));
    TakeAny(rest, " ");
    const auto* unit = std::ranges::find_if(
        kUnits, [&](const Unit& known) { return known.names.find(name) != std::string::npos; });
    double count = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), count);
    if (error != std::errc() || end != digits.end() || unit == kUnits.end()) {
      return Invalid(
          R"(%s is not a duration; write a number and a unit, such as "500ms", "30s", "1h30m" or "2d")",
          Quoted(text));
    }
    seconds += count * unit->seconds;
  } while (!rest.empty());
  if (seconds > kMaxSeconds) return Invalid("the duration %s is over ten years", Quoted(text));
  return std::chrono::round<Duration>(std::chrono::duration<double>(seconds));
}

std::string FormatDuration(Duration duration) {
  int64_t rest_ms = std::chrono::round<std::chrono::milliseconds>(duration).count();
  if (rest_ms >= 10'000) rest_ms = (rest_ms + 500) / 1000 * 1000;
  std::string text;
  for (const Unit& unit : std::span(kUnits).subspan(1)) {
    const auto unit_ms = static_cast<int64_t>(unit.seconds * 1000);
    const bool second = !text.empty();
    if (rest_ms >= unit_ms) {
      absl::StrAppendFormat(&text, "%d%s", rest_ms / unit_ms,
                            unit.names.substr(1, unit.names.find(' ', 1) - 1));
      rest_ms %= unit_ms;
    }
    if (second) break;
  }
  return text.empty() ? "0s" : text;
}

// Only the latest * is ever tried again, so the time is at most the product of the lengths.
bool GlobMatches(std::string_view glob, std::string_view text) {
  size_t g = 0;
  size_t t = 0;
  std::optional<std::pair<size_t, size_t>> star;
  while (t < text.size()) {
    if (g < glob.size() && glob[g] == '*') {
      star = {++g, t};
    } else if (g < glob.size() && (glob[g] == '?' || glob[g] == text[t])) {
      t = glob[g++] == '?' ? NextCharacter(text, t) : t + 1;
    } else if (star) {
      g = star->first;
      t = star->second = NextCharacter(text, star->second);
    } else {
      return false;
    }
  }
  return glob.find_first_not_of('*', g) == std::string_view::npos;
}

}  // namespace summaryd
