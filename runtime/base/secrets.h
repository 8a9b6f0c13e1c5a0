// Keeps secrets out of an exception's message, which is stored in the run and sent to receivers.
#pragma once

#include <string>
#include <string_view>

namespace summaryd {

// Replaces the password of each URL in `text` with "***". A long user name with no password is a
// token, and is replaced too.
std::string MaskUrlPasswords(std::string_view text);

// Also replaces the value of each variable of this process whose name suggests a secret, such as
// HF_TOKEN or AWS_SECRET_ACCESS_KEY.
std::string MaskOwnSecrets(std::string_view text);

}  // namespace summaryd
