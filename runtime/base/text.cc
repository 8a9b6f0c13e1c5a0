#include "runtime/base/text.h"

#include <utf8.h>

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace summaryd {
namespace {

// Control characters, which terminals obey; line separators; and the marks that reorder a line.
bool IsControl(uint32_t code) {
  return code < 0x20 || (code >= 0x7F && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

bool IsUtf8(std::string_view text) { return utf8::is_valid(text.begin(), text.end()); }

std::string RepairUtf8(std::string_view text, size_t max_bytes) {
  std::string result;
  text = text.substr(0, std::min(text.size(), max_bytes) + 4);
  // The library throws if the text ends inside a character, so the text gets one more byte.
  const std::string padded = std::string(text) + " ";
  utf8::replace_invalid(padded.begin(), padded.end(), std::back_inserter(result));
  result.resize(std::min(result.size() - 1, max_bytes));
  result.erase(utf8::find_invalid(result.begin(), result.end()), result.end());
  return result;
}

std::string Printable(std::string_view text, size_t max_bytes) {
  std::string result;
  while (!text.empty() && result.size() < max_bytes) {
    const std::string_view start = text.substr(0, 4);
    const char* next = start.begin();
    const bool is_valid = utf8::find_invalid(start.begin(), start.end()) != next;
    const bool is_plain = is_valid && !IsControl(utf8::unchecked::next(next));
    const std::string_view character = text.substr(0, is_valid ? next - start.begin() : 1);
    for (const char byte : character)
      result +=
          is_plain ? std::string(1, byte) : absl::StrFormat("\\x%02x", static_cast<uint8_t>(byte));
    text.remove_prefix(character.size());
  }
  return text.empty() ? result : result + "...";
}

std::string Quoted(std::string_view text) { return absl::StrFormat("\"%s\"", Printable(text)); }

std::string PercentEncode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char byte : text) {
    if (absl::ascii_isalnum(byte) || kept.find(byte) != std::string_view::npos) {
      encoded += byte;
    } else {
      absl::StrAppendFormat(&encoded, "%%%02X", static_cast<uint8_t>(byte));
    }
  }
  return encoded;
}

std::string ShellWord(const std::string& text) {
  if (!text.empty() && PercentEncode(text, "-_./:") == text) return text;
  return "'" + absl::StrReplaceAll(text, {{"'", R"('\'')"}}) + "'";
}

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    const auto byte =
        text[0] == '%' && text.size() >= 3 ? ParseUnsigned(text.substr(1, 2), 16) : std::nullopt;
    decoded += byte ? static_cast<char>(*byte) : text[0];
    text.remove_prefix(byte ? 3 : 1);
  }
  return decoded;
}

std::optional<uint64_t> ParseUnsigned(std::string_view text, int base) {
  uint64_t value = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), value, base);
  if (error != std::errc() || rest != text.end()) return std::nullopt;
  return value;
}

std::string Plural(uint64_t count, std::string_view noun) {
  return absl::StrFormat("%d %s%s", count, noun, count == 1 ? "" : "s");
}

}  // namespace summaryd
