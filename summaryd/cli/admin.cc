#include "summaryd/cli/admin.h"

#include <unistd.h>

#include "runtime/base/credentials.h"
#include "runtime/base/names.h"
#include "summaryd/access/access.h"
#include "summaryd/base/sockets.h"
#include "summaryd/shipper/transport.h"

namespace summaryd::cli {

std::string ChosenAddress(const std::string& given) {
  const std::string path = CredentialsFromEnvironment();
  return given.empty() && !path.empty() ? ReadCredentials(path).value_or(Credentials()).address
                                        : given;
}

absl::StatusOr<std::string> CallAsAdmin(const std::string& address, const std::string& method,
                                        const std::string& request,
                                        std::chrono::milliseconds timeout) {
  const Endpoint endpoint = {.address = address, .credentials_path = CredentialsFromEnvironment()};
  absl::StatusOr<std::string> answer = CallUnary(endpoint, method, request, timeout);
  if (answer.ok() || !endpoint.credentials_path.empty()) return answer;
  // An address that we could listen on is one of this host's.
  const bool is_here = !address.starts_with("unix:") &&
                       CheckCanListen(address.substr(0, address.rfind(':')) + ":0").ok();
  if (!is_here) return answer;
  const Fd keys(open(DefaultKeysFolder().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  const std::string name = SocketName(address);
  if (faccessat(keys.get(), name.c_str(), F_OK, 0) != 0) return answer;
  const absl::StatusOr<std::string> local = CallUnary(
      {.address = SocketAddress(keys, name), .credentials_path = ""}, method, request, timeout);
  return absl::IsUnavailable(local.status()) ? answer : local;
}

}  // namespace summaryd::cli
