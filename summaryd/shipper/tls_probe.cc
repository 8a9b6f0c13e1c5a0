#include "summaryd/shipper/tls_probe.h"

#include <netdb.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "summaryd/base/issuers.h"
#include "summaryd/base/openssl.h"

namespace summaryd {
namespace {

Fd Dial(const std::string& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const std::string port = address.substr(address.rfind(':') + 1);
  if (getaddrinfo(std::string(HostOf(address)).c_str(), port.c_str(), &hints, &found) != 0)
    return {};
  const Owned<addrinfo> owner(found, freeaddrinfo);
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Fd link(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval timeout = {.tv_sec = 2, .tv_usec = 0};
    for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
      setsockopt(link.get(), SOL_SOCKET, option, &timeout, sizeof timeout);
    if (connect(link.get(), entry->ai_addr, entry->ai_addrlen) == 0) return link;
  }
  return {};
}

// Empty if the certificate is in order.
std::string FaultOf(SSL& session, const Credentials& credentials) {
  const X509* certificate = SSL_get0_peer_certificate(&session);
  switch (const auto result = SSL_get_verify_result(&session)) {
    case X509_V_OK: return "";
    case X509_V_ERR_CERT_HAS_EXPIRED:
      return X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0
                 ? "its certificate expired on " + FormatTime(X509_get0_notAfter(certificate))
                 : "the certificate of its issuer has expired";
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return "its certificate is not valid until " + FormatTime(X509_get0_notBefore(certificate)) +
             "; check this host's clock";
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
      return "it is the wrong host: its certificate is not for " + credentials.server_name;
    default:
      return absl::StrFormat(
          "it is the wrong host, or has a new certificate: the credentials do not trust the one "
          "that it shows (%s)",
          X509_verify_cert_error_string(result));
  }
}

}  // namespace

bool MayBeTls(const std::string& address, const absl::Status& failure) {
  constexpr std::array kOtherCauses = {"refused",  "DNS",    "unreachable", "No route",
                                       "imed out", "imeout", "proxy"};
  return absl::IsUnavailable(failure) && !address.starts_with("unix:") &&
         std::ranges::none_of(kOtherCauses, [&](const char* words) {
           return absl::StrContains(failure.message(), words);
         });
}

absl::Status ProbeTls(const std::string& address, const std::optional<Credentials>& credentials) {
  const Fd link = Dial(address);
  const Owned<SSL_CTX> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (!link.valid() || !context) return absl::OkStatus();
  if (credentials && credentials->trusted.empty())
    SSL_CTX_load_verify_file(context.get(), SystemIssuersFile().c_str());
  for (const Owned<X509>& trusted : ParseCertificates(credentials ? credentials->trusted : ""))
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context.get()), trusted.get());
  const Owned<SSL> session(SSL_new(context.get()), SSL_free);
  constexpr std::array<unsigned char, 3> kHttp2 = {2, 'h', '2'};
  SSL_set_alpn_protos(session.get(), kHttp2.data(), kHttp2.size());
  SSL_set_fd(session.get(), link.get());
  if (credentials) {
    SSL_set1_host(session.get(), credentials->server_name.c_str());
    // Record the first fault, and let the handshake go on so that the certificate can be read.
    SSL_set_verify(session.get(), SSL_VERIFY_PEER, [](int ok, X509_STORE_CTX* store) {
      auto* self = static_cast<SSL*>(
          X509_STORE_CTX_get_ex_data(store, SSL_get_ex_data_X509_STORE_CTX_idx()));
      if (ok == 0 && *static_cast<int*>(SSL_get_app_data(self)) == X509_V_OK)
        *static_cast<int*>(SSL_get_app_data(self)) = X509_STORE_CTX_get_error(store);
      return 1;
    });
  }
  int first_fault = X509_V_OK;
  SSL_set_app_data(session.get(), &first_fault);
  ERR_clear_error();
  std::string fault;
  if (SSL_connect(session.get()) == 1) {
    SSL_set_verify_result(session.get(), first_fault);
    fault = credentials ? FaultOf(*session, *credentials)
                        : "it wants TLS and a token; set SUMMARYD_CREDENTIALS to a file from "
                          "`summaryd token`";
  } else if (credentials && ERR_GET_REASON(ERR_peek_error()) == SSL_R_WRONG_VERSION_NUMBER) {
    fault = "it does not speak TLS; start it with --tls, or unset SUMMARYD_CREDENTIALS";
  }
  ERR_clear_error();
  if (fault.empty()) return absl::OkStatus();
  return absl::UnauthenticatedError(
      absl::StrFormat("cannot use the daemon at %s: %s", address, fault));
}

}  // namespace summaryd
