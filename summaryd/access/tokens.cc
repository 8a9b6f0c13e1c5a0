#include "summaryd/access/tokens.h"

#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/access/certificate.h"

namespace summaryd {
namespace {

constexpr size_t kIdDigits = 8;

using Bytes = std::array<unsigned char, SHA256_DIGEST_LENGTH>;

std::string ToHex(const Bytes& bytes) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

// A secret is 256 random bits, so a slow or salted hash would add nothing.
std::string Sha256(std::string_view secret) {
  Bytes digest{};
  SHA256(reinterpret_cast<const unsigned char*>(secret.data()), secret.size(), digest.data());
  return ToHex(digest);
}

bool IsId(std::string_view text) {
  return text.size() == kIdDigits && std::ranges::all_of(text, absl::ascii_isxdigit);
}

}  // namespace

bool Token::Covers(std::string_view run) const {
  return prefix.empty() || run == prefix || run.starts_with(prefix + "/");
}

absl::StatusOr<std::string> Tokens::Add(Token& token) const {
  Bytes random{};
  if (RAND_bytes(random.data(), random.size()) != 1)
    return absl::InternalError("OpenSSL has no random bytes");
  token.id = Hex(RandomId()).substr(0, kIdDigits);
  std::string secret = token.id + "." + ToHex(random);
  token.sha256 = Sha256(secret);
  token.created_unix_seconds = UnixSeconds();
  SUMMARYD_RETURN_IF_ERROR(MakeKeysFolder(folder_));
  SUMMARYD_RETURN_IF_ERROR(Write(token));
  return secret;
}

absl::StatusOr<std::vector<Token>> Tokens::List() const {
  const absl::StatusOr<std::vector<std::string>> names = ListDirectory(folder_);
  std::vector<Token> tokens;
  if (absl::IsNotFound(names.status())) return tokens;
  SUMMARYD_RETURN_IF_ERROR(names.status());
  for (const std::string& name : *names) {
    if (!IsId(name)) continue;
    SUMMARYD_ASSIGN_OR_RETURN(tokens.emplace_back(), Read(name));
  }
  std::ranges::sort(tokens, {}, &Token::created_unix_seconds);
  return tokens;
}

absl::StatusOr<Token> Tokens::Revoke(const std::string& which) const {
  SUMMARYD_ASSIGN_OR_RETURN(std::vector<Token> tokens, List());
  std::erase_if(tokens, [&](const Token& token) {
    return token.id != which && (token.name != which || token.revoked);
  });
  if (tokens.size() != 1) {
    return Invalid("%s names %s in %s; `summaryd token --list` has the ids", Quoted(which),
                   Plural(tokens.size(), "token"), folder_);
  }
  tokens[0].revoked = true;
  SUMMARYD_RETURN_IF_ERROR(Write(tokens[0]));
  return tokens[0];
}

absl::StatusOr<Token> Tokens::Check(std::string_view secret) {
  if (secret.empty()) return absl::UnauthenticatedError("the call has no token");
  const auto unknown = [] {
    return absl::UnauthenticatedError("the daemon does not know this token");
  };
  const std::string id(secret.substr(0, kIdDigits));
  if (!IsId(id)) return unknown();
  const MutexLock lock(mutex_);
  if (const auto known = recent_.find(id);
      known == recent_.end() || Now() > known->second.first + std::chrono::seconds(1)) {
    absl::StatusOr<Token> read = Read(id);
    if (absl::IsNotFound(read.status())) return unknown();
    if (!read.ok())
      return absl::UnauthenticatedError("the daemon cannot read its record of this token");
    recent_[id] = {Now(), *std::move(read)};
  }
  const Token& token = recent_[id].second;
  const std::string hash = Sha256(secret);
  if (token.sha256.size() != hash.size() ||
      CRYPTO_memcmp(token.sha256.data(), hash.data(), hash.size()) != 0)
    return unknown();
  if (token.revoked) return absl::UnauthenticatedError("token " + id + " was revoked");
  return token;
}

absl::StatusOr<Token> Tokens::Read(const std::string& id) const {
  const std::string path = folder_ + "/" + id;
  SUMMARYD_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path, 64 * kKiB));
  try {
    const auto json = nlohmann::json::parse(text);
    return Token{.id = id,
                 .name = json.at("name"),
                 .prefix = json.at("prefix"),
                 .address = json.value("address", ""),
                 .admin = json.at("admin"),
                 .read = json.value("read", false),
                 .revoked = json.at("revoked"),
                 .created_unix_seconds = json.at("created"),
                 .sha256 = json.at("sha256")};
  } catch (const nlohmann::json::exception&) {
    return Invalid("%s is damaged; delete it", path);
  }
}

absl::Status Tokens::Write(const Token& token) const {
  const nlohmann::json json = {
      {"name", RepairUtf8(token.name)}, {"prefix", token.prefix},
      {"admin", token.admin},           {"read", token.read},
      {"revoked", token.revoked},       {"created", token.created_unix_seconds},
      {"sha256", token.sha256},         {"address", RepairUtf8(token.address)}};
  return WritePrivateFile(folder_ + "/" + token.id, json.dump(2) + "\n");
}

}  // namespace summaryd
