// Keeps secrets out of a job's texts, which are stored in the run and sent to receivers. Each
// function puts "***" in place of a secret. Mask a text before it is cut to length, since a part of
// a secret is not recognized.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace summaryd {

// Masks these in any text, such as an exception's message:
// - the value of each variable or argument of this process whose name suggests a secret;
// - the password of a URL, and every value in its query;
// - a token of a well-known shape, and a quoted string that looks random;
// - a value that is given a name such as `password` or `api_key`;
// - what MaskSourceLine() does, in the source lines that a traceback quotes.
std::string MaskOwnSecrets(std::string_view text);

// For a line of source code. It also masks each string literal that could be a password.
std::string MaskSourceLine(std::string_view line);

// Masks each value that `words` give to a name that suggests a secret, as in `HF_TOKEN=x` or
// `--api-key x`. A word may be a whole command, as after `bash -c`.
std::string MaskArguments(std::string_view text, const std::vector<std::string>& words);

// Returns the words as one line. It also masks each word or value that looks random.
std::string MaskCommand(const std::vector<std::string>& words);

// Masks only the passwords and queries of URLs. A long user name with no password is a token.
std::string MaskUrlPasswords(std::string_view text);

}  // namespace summaryd
