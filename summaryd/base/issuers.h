// Where this host keeps the certificates of the issuers that it trusts.
#pragma once

#include <string>

namespace summaryd {

// SSL_CERT_FILE, else the bundle of this host's distribution. The TLS libraries' own default will
// not do, because a wheel's libraries were built on another host.
std::string SystemIssuersFile();

}  // namespace summaryd
