#include "runtime/base/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "runtime/base/posix.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

// The words with which a message about an incident starts, and their SGR parameters.
struct Lead {
  std::string_view words;
  std::string_view colour;
};
constexpr std::array kLeads = {Lead{.words = "ALERT (critical)", .colour = "1;31"},
                               Lead{.words = "ALERT (warning)", .colour = "1;33"},
                               Lead{.words = "ALERT (info)", .colour = "1"},
                               Lead{.words = "ALERT", .colour = "1;31"},
                               Lead{.words = "Resolved", .colour = "1;32"},
                               Lead{.words = "Finished", .colour = "1;32"},
                               Lead{.words = "incident", .colour = "1"}};

size_t TerminalColumns() {
  winsize size{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) return size.ws_col;
  return ParseUnsigned(GetEnv("COLUMNS").value_or("")).value_or(80);
}

size_t CharactersIn(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0U) != 0x80; });
}

// Returns `text` with line breaks between words, for a first line of which `used` columns are full.
std::string WrapAtWords(std::string_view text, size_t used, size_t columns) {
  std::string wrapped;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' ', 1));  // With the space before it.
    text.remove_prefix(word.size());
    if (word.starts_with(' ') && used + CharactersIn(word) > columns) {
      wrapped += "\n ";
      used = 1;
    }
    wrapped += word;
    used += CharactersIn(word);
  }
  return wrapped;
}

}  // namespace

std::string ForStderr(std::string_view prefix, std::string_view message) {
  const auto* lead =
      std::ranges::find_if(kLeads, [&](const Lead& one) { return message.starts_with(one.words); });
  if (lead == kLeads.end() || isatty(STDERR_FILENO) == 0)
    return absl::StrFormat("%s%s\n", prefix, message);
  const bool has_colour = !GetEnv("NO_COLOR") && GetEnv("TERM") != "dumb";
  const auto paint = [&](std::string_view text, std::string_view colour) {
    return has_colour ? absl::StrFormat("\033[%sm%s\033[0m", colour, text) : std::string(text);
  };
  message.remove_prefix(lead->words.size());
  const size_t end = message.rfind(std::string(kBeforeCommand) + "summaryd explain ");
  std::string text = absl::StrFormat(
      "%s%s%s\n", prefix, paint(lead->words, lead->colour),
      WrapAtWords(message.substr(0, end), prefix.size() + lead->words.size(), TerminalColumns()));
  if (end == std::string_view::npos) return text;
  return text + "  More: " + paint(message.substr(end + kBeforeCommand.size()), "36") + "\n";
}

}  // namespace summaryd
