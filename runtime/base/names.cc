#include "runtime/base/names.h"

#include <arpa/inet.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

absl::Status CheckText(std::string_view what, std::string_view text, size_t max_bytes) {
  if (text.size() > max_bytes) {
    return Invalid("%s %s has %d bytes, over the %s length limit of %d", what, Quoted(text),
                   text.size(), what, max_bytes);
  }
  if (!IsUtf8(text)) return Invalid("%s %s is not UTF-8", what, Quoted(text));
  return absl::OkStatus();
}

bool HasControlCharacter(std::string_view text) {
  return std::ranges::any_of(text, absl::ascii_iscntrl);
}

}  // namespace

absl::Status CheckTag(std::string_view tag) {
  if (tag.empty()) return Invalid("the tag is empty");
  SUMMARYD_RETURN_IF_ERROR(CheckText("tag", tag, kMaxTagBytes));
  if (tag.starts_with(kReservedTagPrefix)) {
    return Invalid("tag %s is under %s, which is reserved", Quoted(tag), kReservedTagPrefix);
  }
  return absl::OkStatus();
}

absl::Status CheckFilenameSuffix(std::string_view suffix) {
  SUMMARYD_RETURN_IF_ERROR(CheckText("filename_suffix", suffix, kMaxFilenameSuffixBytes));
  if (suffix.find('/') != std::string_view::npos || HasControlCharacter(suffix)) {
    return Invalid("filename_suffix %s holds a slash or a control character", Quoted(suffix));
  }
  return absl::OkStatus();
}

absl::Status CheckAddress(std::string_view address) {
  const size_t colon = address.rfind(':');
  const bool unix_socket = address.starts_with("unix:") && address != "unix:";
  const bool host_and_port = colon != std::string_view::npos && colon > 0 &&
                             ParseUnsigned(address.substr(colon + 1)).value_or(65536) <= 65535 &&
                             address.find_first_of("/ ") == std::string_view::npos;
  if (!(unix_socket || host_and_port) || HasControlCharacter(address)) {
    return Invalid("address %s is neither HOST:PORT nor unix:PATH", Quoted(address));
  }
  return CheckText("address", address, kKiB);
}

std::string AbsoluteAddress(const std::string& address) {
  if (!address.starts_with("unix:") || address.starts_with("unix:/")) return address;
  std::error_code ignored;
  return "unix:" + RepairUtf8(std::filesystem::absolute(address.substr(5), ignored).string());
}

std::string_view HostOf(std::string_view address) {
  const std::string_view host = address.substr(0, address.rfind(':'));
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

bool IsLoopback(std::string_view host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const std::string name = absl::AsciiStrToLower(std::string(host));
  if (name == "localhost" || name.ends_with(".localhost")) return true;
  // Connecting to the unspecified address reaches loopback too.
  if (in_addr v4{}; inet_pton(AF_INET, name.c_str(), &v4) == 1) {
    return ntohl(v4.s_addr) >> 24U == 127 || v4.s_addr == INADDR_ANY;
  }
  in6_addr v6{};
  return inet_pton(AF_INET6, name.c_str(), &v6) == 1 &&
         (IN6_IS_ADDR_LOOPBACK(&v6) || IN6_IS_ADDR_UNSPECIFIED(&v6));
}

std::string RepairRunNamePart(std::string_view folder_name) {
  std::string name = RepairUtf8(folder_name, kMaxRunNamePartBytes);
  std::ranges::replace_if(name, absl::ascii_iscntrl, '_');
  if (name.starts_with(kReservedFilePrefix)) name[0] = '_';
  return name;
}

absl::StatusOr<RunName> RunName::Parse(std::string_view name) {
  if (name.empty()) return Invalid("the run name is empty");
  SUMMARYD_RETURN_IF_ERROR(CheckText("run name", name, kMaxRunNameBytes));
  if (HasControlCharacter(name)) {
    return Invalid("run name %s holds a control character", Quoted(name));
  }
  if (name.starts_with('/')) {
    return Invalid("run name %s is absolute, so it would leave the logdir", Quoted(name));
  }
  const std::vector<std::string> parts = absl::StrSplit(std::string(name), '/');
  std::string path;
  for (const std::string& part : parts) {
    if (part.empty() || part == ".") continue;
    if (part == "..") {
      return Invalid("run name %s holds \"..\", so it could leave the logdir", Quoted(name));
    }
    if (part.size() > kMaxRunNamePartBytes) {
      return Invalid("run name %s has a part of %d bytes, over the run name part limit of %d",
                     Quoted(name), part.size(), kMaxRunNamePartBytes);
    }
    if (part.starts_with(kReservedFilePrefix)) {
      return Invalid("run name %s has a part that starts with %s, which is reserved", Quoted(name),
                     kReservedFilePrefix);
    }
    if (!path.empty()) path += '/';
    path += part;
  }
  if (path.empty()) return Invalid("run name %s names no folder below the logdir", Quoted(name));
  return RunName(std::move(path));
}

bool IsLossTag(std::string_view tag) {
  return absl::StrContains(absl::AsciiStrToLower(std::string(tag)), "loss");
}

}  // namespace summaryd
