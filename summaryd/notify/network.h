// HTTP and SMTP, over libcurl. Both block, use no proxy for loopback, and keep the URL out of their
// errors.
#pragma once

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "summaryd/notify/message.h"

namespace summaryd {

struct HttpReply {
  int code = 0;
  std::map<std::string, std::string> headers;  // By name, in lower case.
  std::string body;                            // Its start.
};

// Posts JSON with the receiver's headers and those given, each a "Name: value". Follows no
// redirect. An error means that there was no answer.
absl::StatusOr<HttpReply> PostJson(const Receiver& receiver, const std::string& url,
                                   const std::vector<std::string>& headers, const std::string& json,
                                   const std::atomic<bool>& cancel);

// How long a reply asks its sender to keep away: Retry-After, and Discord's own headers.
Duration PauseAskedBy(const HttpReply& reply);

Outcome SendMail(const Receiver& receiver, const std::vector<std::string>& recipients,
                 const std::string& mail, const std::atomic<bool>& cancel);

}  // namespace summaryd
