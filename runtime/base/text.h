// UTF-8 handling. Protobuf refuses a whole message over one bad string, and TensorBoard's loader
// dies of it, so text is checked or repaired before it is encoded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace summaryd {

bool IsUtf8(std::string_view text);

// `text` with U+FFFD for each bad byte, cut between characters to at most `max_bytes`.
std::string RepairUtf8(std::string_view text, size_t max_bytes = std::string::npos);

// `text` made safe for one line of a terminal or a log: valid UTF-8, control characters and
// changes of direction escaped, and cut to about `max_bytes`.
std::string Printable(std::string_view text, size_t max_bytes = 200);

// Printable(text) in double quotes.
std::string Quoted(std::string_view text);

// `text` as one word of a POSIX shell, in quotes if it needs them.
std::string ShellWord(const std::string& text);

// Leaves letters, digits and the characters of `kept` as they are.
std::string PercentEncode(std::string_view text, std::string_view kept = "");

std::string PercentDecode(std::string_view text);

// The whole of `text` as a number in `base`, with no sign or spaces.
std::optional<uint64_t> ParseUnsigned(std::string_view text, int base = 10);

// "1 record", "2 records".
std::string Plural(uint64_t count, std::string_view noun);

}  // namespace summaryd
