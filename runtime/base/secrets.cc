#include "runtime/base/secrets.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "runtime/base/command_line.h"
#include "runtime/base/posix.h"

namespace summaryd {
namespace {

using Words = std::initializer_list<std::string_view>;

constexpr std::string_view kMask = "***";
constexpr size_t kShortestToken = 16;
constexpr size_t kNowhere = std::string_view::npos;

// Builds a copy of a text with some parts masked. The parts are given from left to right.
class MaskedCopy {
 public:
  explicit MaskedCopy(std::string_view text) : text_(text) {}

  void Mask(size_t begin, size_t end) {
    if (begin < copied_ || begin >= end) return;
    copy_.append(text_.substr(copied_, begin - copied_)).append(kMask);
    copied_ = end;
  }
  std::string Finish() { return std::move(copy_.append(text_.substr(copied_))); }

 private:
  std::string_view text_;
  std::string copy_;
  size_t copied_ = 0;
};

bool IsAnyOf(char c, std::string_view set) { return set.find(c) != kNowhere; }

// The end of the run of letters, digits and `others` that starts at `at`.
size_t EndOfWord(std::string_view text, size_t at, std::string_view others) {
  while (at < text.size() && (absl::ascii_isalnum(text[at]) || IsAnyOf(text[at], others))) ++at;
  return at;
}

size_t NextOf(std::string_view text, size_t at, std::string_view set) {
  return std::min(text.find_first_of(set, at), text.size());
}

size_t SkipAny(std::string_view text, size_t at, std::string_view set) {
  return std::min(text.find_first_not_of(set, at), text.size());
}

// The end of a value that has no quotes, without the punctuation of the sentence around it.
size_t EndOfBareValue(std::string_view text, size_t at, std::string_view separators) {
  const auto ends_it = [&](char c) { return IsAnyOf(c, " \t\r\n\"<>`") || IsAnyOf(c, separators); };
  size_t end = at;
  while (end < text.size() && !ends_it(text[end])) ++end;
  while (end > at && IsAnyOf(text[end - 1], ".,:;)]}'\\")) --end;
  return end;
}

bool EndsInAny(std::string_view word, Words endings) {
  return std::ranges::any_of(endings, [&](std::string_view end) { return word.ends_with(end); });
}

// Variables of the environment.

bool HasWordEndingIn(const std::string& name, Words endings) {
  const std::vector<std::string> words = absl::StrSplit(absl::AsciiStrToUpper(name), '_');
  return std::ranges::any_of(words,
                             [&](const std::string& word) { return EndsInAny(word, endings); });
}

bool IsSecret(const std::string& name, const std::string& value) {
  // The value of a variable such as SSH_AUTH_SOCK only says where the secret is.
  if (value.starts_with('/') && access(value.c_str(), F_OK) == 0) return false;
  if (HasWordEndingIn(name, {"PASSWORD", "PASSWD", "PASSPHRASE", "PASS", "PWD", "SECRET"}))
    return value.size() >= 4 && name != "PWD" && name != "OLDPWD";
  // A shorter value is a setting such as "false", and would mask ordinary words.
  return value.size() >= 6 && HasWordEndingIn(name, {"KEY", "TOKEN", "CREDENTIAL", "CREDENTIALS",
                                                     "AUTH", "AUTHORIZATION", "HOOK", "COOKIE"});
}

std::string MaskVariables(std::string_view text) {
  std::vector<std::pair<std::string, std::string>> replacements;
  for (const auto& [name, value] : OwnEnvironment()) {
    const std::string stripped(absl::StripAsciiWhitespace(value));
    if (IsSecret(name, stripped)) replacements.emplace_back(stripped, kMask);
  }
  return absl::StrReplaceAll(std::string(text), replacements);
}

// URLs.

// `url` starts after "://". Returns the offset of the "@" that ends its user and password, or npos.
size_t EndOfUserInfo(std::string_view url) {
  const std::string_view authority = url.substr(0, url.find_first_of("/?#"));
  if (const size_t at = authority.rfind('@'); at != kNowhere) return at;
  // What follows the colon is no port, so it is a password with an unescaped "/", "?" or "#".
  const size_t colon = authority.rfind(':');
  const bool has_password = colon != kNowhere && !authority.starts_with('[') &&
                            !std::ranges::all_of(authority.substr(colon + 1), absl::ascii_isdigit);
  return has_password ? url.rfind('@') : kNowhere;
}

std::string MaskUserInfo(std::string_view text) {
  constexpr size_t kLongestUrl = 2048;
  MaskedCopy copy(text);
  for (size_t at = 0; (at = text.find("://", at)) != kNowhere;) {
    at += 3;
    std::string_view url = text.substr(at, kLongestUrl);
    url = url.substr(0, std::min(url.find_first_of(" \t\r\n"), url.find("://")));
    const size_t end = EndOfUserInfo(url);
    const size_t colon = url.find(':');
    if (end != kNowhere && (colon < end || end >= kShortestToken))
      copy.Mask(colon < end ? at + colon + 1 : at, at + end);
  }
  return copy.Finish();
}

// Masks each value of the query that starts at `at`, and returns the query's end.
size_t MaskQuery(std::string_view text, size_t at, MaskedCopy& copy) {
  const std::string_view all = text.substr(0, EndOfBareValue(text, at, ""));
  while (at < all.size()) {
    const size_t end = NextOf(all, at, "&");
    const size_t equals = all.substr(0, end).find('=', at);
    // A part that is only a token has no "=", or has it as the padding of Base64.
    const bool has_name = equals != kNowhere && SkipAny(all, equals, "=") < end;
    if (has_name || equals != end - 1 || end - at >= kShortestToken)
      copy.Mask(has_name ? equals + 1 : at, end);
    at = end + 1;
  }
  return all.size();
}

// HTTP libraries also quote a path and its query with no scheme or host.
std::string MaskQueries(std::string_view text) {
  MaskedCopy copy(text);
  bool in_url = false;
  for (size_t at = 0; at < text.size(); ++at) {
    in_url = text.substr(at).starts_with("://") || (in_url && !IsAnyOf(text[at], " \t\r\n\"'"));
    if (!IsAnyOf(text[at], "?#&")) continue;
    const size_t name_end = EndOfWord(text, at + 1, "_-.%[]");
    const bool has_pair = name_end > at + 1 && text.substr(name_end).starts_with('=');
    if (text[at] == '?' ? in_url || has_pair : in_url && has_pair)
      at = std::max(MaskQuery(text, at + 1, copy), at + 1) - 1;
  }
  return copy.Finish();
}

// Tokens that are known by their shape.

// Names such as hf_hub_download are made of short words.
bool HasLongRun(std::string_view text) {
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view run = text.substr(at, EndOfWord(text, at, "") - at);
    if (run.size() >= (std::ranges::all_of(run, absl::ascii_islower) ? kShortestToken : 10))
      return true;
    at += run.size();
  }
  return false;
}

std::string MaskKnownTokens(std::string_view text) {
  struct Shape {
    std::string_view prefix;
    std::string_view others = "_-";  // What the token may hold besides letters and digits.
  };
  static constexpr auto kShapes =
      std::to_array<Shape>({{.prefix = "hf_"},
                            {.prefix = "ghp_"},
                            {.prefix = "gho_"},
                            {.prefix = "ghs_"},
                            {.prefix = "ghu_"},
                            {.prefix = "github_pat_"},
                            {.prefix = "glpat-"},
                            {.prefix = "sk-"},
                            {.prefix = "sk_live_"},
                            {.prefix = "xoxb-"},
                            {.prefix = "xoxp-"},
                            {.prefix = "xapp-"},
                            {.prefix = "AKIA"},
                            {.prefix = "ASIA"},
                            {.prefix = "AIza"},
                            {.prefix = "pypi-"},
                            {.prefix = "wandb_v1_"},
                            {.prefix = "ya29.", .others = "_-."},
                            {.prefix = "eyJ", .others = "_-.="},
                            {.prefix = "Bearer ", .others = "_-.=+/~"},
                            {.prefix = "hooks.slack.com/", .others = "/"},
                            {.prefix = "api/webhooks/", .others = "_-/"},
                            {.prefix = "api.telegram.org/bot", .others = "_-:"}});
  MaskedCopy copy(text);
  for (size_t at = 0; at < text.size(); at = EndOfWord(text, at, "") + 1) {
    const auto* shape = std::ranges::find_if(
        kShapes, [&](const Shape& known) { return text.substr(at).starts_with(known.prefix); });
    if (shape == kShapes.end()) continue;
    const size_t begin = at + shape->prefix.size();
    const size_t end = EndOfWord(text, begin, shape->others);
    if (HasLongRun(text.substr(begin, end - begin))) copy.Mask(begin, end);
    at = end;
  }
  return copy.Finish();
}

// Values that are known by their names.

// A tokenizer's tokens and a dict's keys are no secrets.
bool IsSecretName(std::string_view name) {
  std::string plain = absl::AsciiStrToLower(std::string(name));
  std::erase_if(plain, [](char c) { return !absl::ascii_isalpha(c); });
  if (plain.ends_with("token")) {
    return !EndsInAny(plain, {"padtoken", "eostoken", "bostoken", "unktoken", "septoken",
                              "clstoken", "masktoken", "nexttoken", "pertoken", "unexpectedtoken"});
  }
  const bool is_variable = name.ends_with("_KEY") || name.ends_with("_PASS");
  return is_variable || plain == "pw" || plain == "sig" ||
         EndsInAny(plain, {"password",        "passwd",          "passphrase",  "pwd",
                           "secret",          "credential",      "credentials", "auth",
                           "authorization",   "authenticate",    "login",       "cookie",
                           "webhook",         "apikey",          "accesskey",   "secretkey",
                           "privatekey",      "accountkey",      "authkey",     "licensekey",
                           "subscriptionkey", "accesssignature", "apikeys",     "creds"});
}

bool IsUpperCaseName(std::string_view name) {
  return EndOfWord(name, 0, "_") == name.size() && std::ranges::none_of(name, absl::ascii_islower);
}

// The end of the contents of the string that opens at `quote`. A SyntaxError may quote a string
// that is not closed, and a repr() puts a backslash before both quotes.
size_t EndOfLiteral(std::string_view line, size_t quote) {
  const bool is_escaped = quote > 0 && line[quote - 1] == '\\';
  for (size_t at = quote + 1; at < line.size(); ++at) {
    if (line[at] == line[quote]) return is_escaped && line[at - 1] == '\\' ? at - 1 : at;
    if (line[at] == '\\' && !is_escaped) ++at;
  }
  return line.size();
}

// Masks the strings in the expression that starts at `at`, and returns its end. A string that
// names a variable, as in os.environ["HF_TOKEN"], stays.
size_t MaskExpression(std::string_view line, size_t at, MaskedCopy& copy) {
  for (int depth = 0; at < line.size(); ++at) {
    if (IsAnyOf(line[at], "([{")) ++depth;
    if (IsAnyOf(line[at], ")]}") && --depth <= 0 && line[at] != ']') break;
    if (depth <= 0 && IsAnyOf(line[at], ",;")) break;
    if (!IsAnyOf(line[at], "\"'")) continue;
    const bool is_apostrophe = at >= 2 && absl::ascii_isalpha(line[at - 1]) &&
                               absl::ascii_isalpha(line[at - 2]) && line.substr(at - 2, 2) != "rb";
    if (is_apostrophe) continue;
    const size_t end = EndOfLiteral(line, at);
    const std::string_view contents = line.substr(at + 1, end - at - 1);
    const bool is_looked_up =
        IsAnyOf(line[at - 1], "([") && IsUpperCaseName(contents) && IsSecretName(contents);
    if (!is_looked_up) copy.Mask(at + 1, end);
    at = SkipAny(line, end, "\\");
  }
  return at;
}

bool IsInStringOrComment(std::string_view line, size_t at) {
  constexpr size_t kLongestLine = 1000;
  const auto is_quote = [](char c) { return IsAnyOf(c, "\"'"); };
  return at > kLongestLine || line.find("# ") < at ||
         std::ranges::count_if(line.substr(0, at), is_quote) % 2 == 1;
}

// Masks the value that follows a secret's name, which ends at `at`. Returns where to go on.
size_t MaskValueOf(std::string_view name, std::string_view line, size_t at, bool is_source,
                   MaskedCopy& copy) {
  const size_t sign = SkipAny(line, at, "\\\"'] ");
  if (sign == line.size()) return at;
  size_t value = SkipAny(line, sign, "=: ");
  // A header such as Authorization names its scheme first.
  const bool has_scheme =
      line[at] == ':' &&
      std::ranges::any_of(
          Words{"Bearer ", "Basic ", "Token ", "token ", "Digest ", "ApiKey "},
          [&](std::string_view scheme) { return line.substr(value).starts_with(scheme); });
  if (has_scheme) value = SkipAny(line, NextOf(line, value, " "), " ");
  const std::string_view bare =
      line.substr(value, EndOfBareValue(line, value, is_source ? "&;('" : "&;'") - value);
  // These are forms of a command line, a connection string and a header.
  const bool is_flag = name.starts_with("--") && line[at] == ' ' && !bare.starts_with('-');
  const bool is_setting = line[at] == '=' && value == at + 1;
  const bool is_mixed = std::ranges::any_of(bare, absl::ascii_isdigit) &&
                        std::ranges::any_of(bare, absl::ascii_isalpha);
  const bool is_field = has_scheme || (is_mixed && IsAnyOf(line[sign], ":=") && sign <= at + 1);
  // The value is the name of a function that is called, or a string's prefix such as `f`.
  const std::string_view after = line.substr(value + bare.size());
  const bool is_prefix = after.starts_with('(') ||
                         (bare.size() <= 2 && (after.starts_with('"') || after.starts_with('\'')));
  const bool has_brackets =
      is_source ? NextOf(bare, 0, "[{\\") < bare.size()
                : bare.starts_with('[') || bare.starts_with('{') || bare.find('\\') != kNowhere;
  const bool is_code = bare.empty() || is_prefix || has_brackets || bare == "None" ||
                       bare == "True" || bare == "False";
  // In source code, `token=name` passes a variable, unless it is in a string or a comment.
  const bool in_string = has_scheme || (is_source && IsInStringOrComment(line, at));
  if ((is_flag || is_setting || is_field) && !is_code && (!is_source || is_flag || in_string)) {
    copy.Mask(value, value + bare.size());
    return value + bare.size();
  }
  // The next quote closes the header's string.
  if (has_scheme) return MaskExpression(line, NextOf(line, value, "\"'") + 1, copy);
  if (line[at] == '(') return MaskExpression(line, at, copy);
  const bool is_quoted_variable =
      IsAnyOf(line[at], "\\\"'") && (IsUpperCaseName(name) || name.starts_with("--"));
  const bool has_value = IsAnyOf(line[sign], "=:") || (line[sign] == ',' && is_quoted_variable);
  return has_value ? MaskExpression(line, sign + 1, copy) : at;
}

std::string MaskNamedValues(std::string_view line, bool is_source) {
  MaskedCopy copy(line);
  for (size_t at = 0; at < line.size(); ++at) {
    const std::string_view name = line.substr(at, EndOfWord(line, at, "_-") - at);
    at += name.size();
    if (IsSecretName(name)) at = MaskValueOf(name, line, at, is_source, copy);
  }
  return copy.Finish();
}

// Strings that are known by their looks.

// A key switches between digits, small letters and capitals far more often than a name does.
bool LooksRandom(std::string_view text) {
  if (text.size() < kShortestToken || EndOfWord(text, 0, "_-+/=") < text.size()) return false;
  size_t switches = 0;
  for (size_t i = 1; i < text.size(); ++i) {
    const char before = text[i - 1];
    const char c = text[i];
    if (!absl::ascii_isalnum(before) || !absl::ascii_isalnum(c)) continue;
    if (absl::ascii_isdigit(before) != absl::ascii_isdigit(c) ||
        (absl::ascii_islower(before) && absl::ascii_isupper(c))) {
      ++switches;
    }
  }
  const bool is_hex =
      text.size() >= 32 && SkipAny(text, 0, "0123456789abcdefABCDEF-") == text.size();
  return is_hex || 10 * switches >= 3 * text.size();
}

// The strings of a model's code are mostly plain words, dtypes, paths and dotted names.
bool CouldBeAPassword(std::string_view text) {
  if (text.size() < 7 || NextOf(text, 0, " ,{") < text.size() || text.find("://") != kNowhere ||
      text.find(kMask) != kNowhere)
    return false;
  const bool is_dtype =
      EndsInAny(text.substr(0, NextOf(text, 0, "123456789")), {"float", "int", "complex"});
  const bool has_capitals = std::ranges::any_of(text.substr(1), absl::ascii_isupper);
  if (NextOf(text, 0, "./") < text.size())
    return has_capitals && !text.starts_with('/') &&
           (text.size() >= 2 * kShortestToken ||
            (text.find('/') == kNowhere && std::ranges::any_of(text, absl::ascii_isdigit)));
  if (IsUpperCaseName(text) && IsSecretName(text)) return false;
  return !is_dtype && (std::ranges::any_of(text, absl::ascii_isdigit) ||
                       (has_capitals && text.size() >= 12) || text.size() >= 2 * kShortestToken);
}

// Every quote is tried as the start of a string, since prose has apostrophes.
std::string MaskSuspectStrings(std::string_view line, bool is_source) {
  MaskedCopy copy(line);
  for (size_t at = NextOf(line, 0, "\"'"); at < line.size(); at = NextOf(line, at + 1, "\"'")) {
    const size_t end = NextOf(line, at + 1, "\"'\\");
    const std::string_view contents = line.substr(at + 1, end - at - 1);
    const bool is_between_strings = contents.empty() || IsAnyOf(contents[0], ")]}:,");
    if (LooksRandom(contents) || (is_source && !is_between_strings && CouldBeAPassword(contents)))
      copy.Mask(at + 1, end);
  }
  return copy.Finish();
}

// Arguments of a command.

bool IsSecretArgument(std::string_view name, const std::string& value) {
  if (name == "-p") return CouldBeAPassword(value);  // It may also be a port or a path.
  if (name == "-u" || name == "--user") return value.find(':') != kNowhere;
  const std::string lower = absl::AsciiStrToLower(value);
  if (lower == "true" || lower == "false" || lower == "none") return false;
  if (IsUpperCaseName(name)) return IsSecret(std::string(name), value);
  const std::string variable = absl::StrReplaceAll(std::string(name), {{"-", "_"}, {".", "_"}});
  if (IsSecretName(name) || variable.ends_with("_pass")) return IsSecret("SECRET", value);
  // An option such as --text_key names a column, so a plain word under it is no secret.
  const bool looks_made_up =
      value.size() >= kShortestToken || std::ranges::any_of(value, absl::ascii_isdigit);
  return looks_made_up && IsSecret(variable, value);
}

void AddSecretValues(const std::vector<std::string>& words,
                     std::vector<std::pair<std::string, std::string>>& replacements) {
  for (size_t i = 0; i < words.size(); ++i) {
    auto [name, value] =
        std::pair<std::string, std::string>(absl::StrSplit(words[i], absl::MaxSplits('=', 1)));
    // A config's key and a header's name start with no dash, as in `--opts DB.PASSWORD x`.
    const bool is_key = EndOfWord(name, 0, "_.-:") == name.size() &&
                        NextOf(name, 0, "_.:") < name.size() && IsSecretName(name);
    const bool takes_next =
        name.starts_with('-') || name == "Bearer" || words[i].ends_with('=') || is_key;
    if (value.empty() && takes_next && i + 1 < words.size() && !words[i + 1].starts_with("--"))
      value = words[i + 1];
    if (IsSecretArgument(name == "Bearer" ? "token" : name, value))
      replacements.emplace_back(value, "***");
  }
}

// Each value has the mask that replaces it.
std::vector<std::pair<std::string, std::string>> SecretValuesIn(
    const std::vector<std::string>& words) {
  std::vector<std::pair<std::string, std::string>> replacements;
  AddSecretValues(words, replacements);
  for (const std::string& word : words) {
    AddSecretValues({word.substr(word.find('=') + 1)}, replacements);  // As in --env=HF_TOKEN=x.
    AddSecretValues(absl::StrSplit(word, absl::ByAnyChar(" \t\n;&|?'\""), absl::SkipEmpty()),
                    replacements);
  }
  return replacements;
}

// For one word of a command: a key under any name, `-pPASSWORD`, and `user:password@host`.
std::string MaskUnnamedSecret(const std::string& word) {
  // An "=" at the end is the padding of Base64.
  const size_t start = word.substr(0, word.find_last_not_of('=') + 1).find('=') + 1;
  const std::string value = word.substr(start);
  if (start == 0 && word.starts_with("-p") && CouldBeAPassword(word.substr(2))) return "-p***";
  const bool is_key = !value.starts_with('-') && LooksRandom(value) && HasLongRun(value);
  const std::string shown = is_key ? std::string(kMask) : MaskUserInfo("://" + value).substr(3);
  return word.substr(0, start) + shown;
}

std::string MaskLines(std::string_view text, bool is_all_source) {
  if (text.empty()) return "";
  // This bounds the work. Far less is ever kept.
  constexpr size_t kLongestText = 16 * size_t{1024};
  const std::string without_own =
      MaskVariables(MaskArguments(text, ReadWords("/proc/self/cmdline")));
  const std::string known = MaskKnownTokens(MaskUrlPasswords(without_own.substr(0, kLongestText)));
  std::string masked;
  for (size_t at = 0; at < known.size();) {
    const size_t end = NextOf(known, at, "\n");
    const std::string_view line = std::string_view(known).substr(at, end - at);
    // A traceback indents its source lines, also where a repr() has put it on one line.
    const bool is_source =
        is_all_source || line.starts_with("    ") || line.find("\\n    ") != kNowhere;
    masked += MaskSuspectStrings(MaskNamedValues(line, is_source), is_source);
    masked += known.substr(end, 1);
    at = end + 1;
  }
  return masked;
}

}  // namespace

std::string MaskArguments(std::string_view text, const std::vector<std::string>& words) {
  return absl::StrReplaceAll(std::string(text), SecretValuesIn(words));
}

std::string MaskOwnSecrets(std::string_view text) {
  return MaskLines(text, /*is_all_source=*/false);
}

std::string MaskCommand(const std::vector<std::string>& words) {
  const auto secrets = SecretValuesIn(words);
  // Nothing is escaped, since a secret is found by its spelling.
  const auto append = [&](std::string* out, const std::string& given) {
    const char* quote = given.empty() || NextOf(given, 0, " \t\n") < given.size() ? "'" : "";
    absl::StrAppend(out, quote, MaskUnnamedSecret(absl::StrReplaceAll(given, secrets)), quote);
  };
  return MaskOwnSecrets(absl::StrJoin(words, " ", append));
}

std::string MaskSourceLine(std::string_view line) {
  return MaskLines(line, /*is_all_source=*/true);
}

std::string MaskUrlPasswords(std::string_view text) { return MaskQueries(MaskUserInfo(text)); }

}  // namespace summaryd
