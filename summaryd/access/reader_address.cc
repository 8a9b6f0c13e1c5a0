#include "summaryd/access/reader_address.h"

#include <algorithm>
#include <vector>

#include "runtime/base/names.h"
#include "runtime/base/posix.h"

namespace summaryd {
namespace {

// With its colon.
std::string PortSuffix(const std::string& address) {
  return address.substr(std::min(address.rfind(':'), address.size()));
}

// How many readers an address is likely to serve. Loopback serves one host, and a machine's own
// name may mean nothing elsewhere.
enum Merit : uint8_t { kLoopback = 1, kTunnel, kListening, kHostName, kForJobs, kForReaders };

Merit MeritOf(const Token& token) {
  const std::string_view host = HostOf(token.address);
  if (IsLoopback(host)) return kTunnel;
  if (host == HostName()) return kHostName;
  return token.read || token.admin ? kForReaders : kForJobs;
}

}  // namespace

bool IsAnyHost(std::string_view host) { return host == "0.0.0.0" || host == "::"; }

void ReaderAddress::NoteListening(const std::string& address, const Tokens* tokens) {
  const std::string_view host = HostOf(address);
  if (!IsAnyHost(host)) {
    Offer(address, IsLoopback(host) ? kLoopback : kListening);
    return;
  }
  Offer(HostName() + PortSuffix(address), kListening);
  if (tokens == nullptr) return;
  std::vector<Token> newest_first = tokens->List().value_or(std::vector<Token>());
  std::ranges::reverse(newest_first);
  for (const Token& token : newest_first) {
    if (!token.revoked && PortSuffix(token.address) == PortSuffix(address))
      Offer(token.address, MeritOf(token));
  }
}

void ReaderAddress::NoteCall(const Token& token, std::string_view dialed) {
  if (token.address.empty()) return;
  // A caller that overrides its token's address shows that the daemon has moved, unless it only
  // takes a shorter way from the daemon's own host.
  const std::string_view host = HostOf(token.address);
  const bool is_shortcut = IsLoopback(HostOf(dialed)) && !IsLoopback(host) && host != HostName();
  if (dialed.empty() || dialed == token.address || is_shortcut)
    Offer(token.address, MeritOf(token));
}

void ReaderAddress::Offer(const std::string& address, int merit) {
  const MutexLock lock(mutex_);
  if (merit <= merit_) return;
  merit_ = merit;
  on_change_(address);
}

}  // namespace summaryd
