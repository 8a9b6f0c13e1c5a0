#include "runtime/base/text.h"

#include <array>
#include <bit>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace summaryd {
namespace {

// The length of the well-formed character that starts the non-empty `text`, or 0.
size_t CharacterLength(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    if ((byte & 0xC0U) != 0x80) return 0;
    code = (code << 6U) | (byte & 0x3FU);
  }
  static constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < kSmallest[length] || code > 0x10FFFF || surrogate ? 0 : length;
}

// C1 controls, which terminals obey; line separators; and the marks that reorder a line.
bool IsWideControl(std::string_view character) {
  const auto within = [&](std::string_view low, std::string_view high) {
    return character >= low && character <= high;
  };
  // NOLINTBEGIN(misc-misleading-bidirectional)
  return within("\xC2\x80", "\xC2\x9F") || within("\xE2\x80\xA8", "\xE2\x80\xAE") ||
         within("\xE2\x81\xA6", "\xE2\x81\xA9");
  // NOLINTEND(misc-misleading-bidirectional)
}

}  // namespace

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = CharacterLength(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string RepairUtf8(std::string_view text, size_t max_bytes) {
  std::string result;
  while (!text.empty()) {
    const size_t length = CharacterLength(text);
    const std::string_view character = length == 0 ? "\uFFFD" : text.substr(0, length);
    if (result.size() + character.size() > max_bytes) break;
    result += character;
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

std::string Printable(std::string_view text, size_t max_bytes) {
  std::string result;
  while (!text.empty() && result.size() < max_bytes) {
    const size_t length = CharacterLength(text);
    const auto lead = static_cast<uint8_t>(text[0]);
    if (length == 0 || lead < 0x20 || lead == 0x7F) {
      absl::StrAppendFormat(&result, "\\x%02x", lead);
    } else if (IsWideControl(text.substr(0, length))) {
      for (const char byte : text.substr(0, length)) {
        absl::StrAppendFormat(&result, "\\x%02x", static_cast<uint8_t>(byte));
      }
    } else {
      result += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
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
