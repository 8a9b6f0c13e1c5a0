// How an alert looks on a terminal.
#pragma once

#include <string>
#include <string_view>

namespace summaryd {

// Separates an alert line from the `explain` command with which it ends.
inline constexpr std::string_view kBeforeCommand = ". More: ";

// Returns `prefix` and `message` as stderr should get them, with a final newline. That is one line,
// unless stderr is a terminal and the message is about an incident. Such a message is wrapped at
// words and has colour, and its command has a line of its own so that it can be pasted.
std::string ForStderr(std::string_view prefix, std::string_view message);

}  // namespace summaryd
