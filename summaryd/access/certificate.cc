#include "summaryd/access/certificate.h"

#include <openssl/x509v3.h>
#include <sys/stat.h>

#include <filesystem>

#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/base/openssl.h"

namespace summaryd {
namespace {

namespace fs = std::filesystem;

// Clients trust our own certificate directly, so it can have one fixed name at every address.
constexpr const char* kOwnName = "summaryd";
constexpr int kDaySeconds = 24 * 3600;

struct Paths {
  static Paths In(const std::string& keys) {
    return {.chain = keys + "/cert.pem", .key = keys + "/key.pem", .issuer = keys + "/ca.pem"};
  }

  std::string chain;
  std::string key;
  std::string issuer;  // May be empty.
};

template <typename Write>
std::string ToPem(const Write& write) {
  const Owned<BIO> memory(BIO_new(BIO_s_mem()), BIO_free_all);
  write(memory.get());
  std::string text(BIO_ctrl_pending(memory.get()), '\0');
  BIO_read(memory.get(), text.data(), static_cast<int>(text.size()));
  return text;
}

std::string ToPem(const Owned<X509>& certificate) {
  return ToPem([&](BIO* out) { PEM_write_bio_X509(out, certificate.get()); });
}

absl::StatusOr<Certificate> Load(const Paths& paths) {
  Certificate loaded;
  SUMMARYD_ASSIGN_OR_RETURN(loaded.chain, ReadSmallFile(paths.chain, kMiB));
  const absl::StatusOr<std::string> key_text = ReadSmallFile(paths.key, kMiB);
  if (!key_text.ok()) return Invalid("%s", key_text.status().message());
  loaded.key = *key_text;
  const std::vector<Owned<X509>> chain = ParseCertificates(loaded.chain);
  if (chain.empty()) return Invalid("%s holds no certificate in PEM", paths.chain);
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(ReaderOf(loaded.key).get(), nullptr, no_passphrase, nullptr),
      EVP_PKEY_free);
  if (!key) return Invalid("%s holds no private key in PEM, or has a passphrase", paths.key);
  if (X509_check_private_key(chain[0].get(), key.get()) != 1)
    return Invalid("%s is not the key of %s", paths.key, paths.chain);
  if (const ASN1_TIME* end = X509_get0_notAfter(chain[0].get()); X509_cmp_current_time(end) < 0)
    loaded.expired = FormatTime(end);

  // Copy only the certificates, since the file may hold the private key too.
  if (!paths.issuer.empty()) {
    SUMMARYD_ASSIGN_OR_RETURN(const std::string issuers, ReadSmallFile(paths.issuer, kMiB));
    for (const Owned<X509>& issuer : ParseCertificates(issuers)) loaded.trusted += ToPem(issuer);
    if (loaded.trusted.empty()) return Invalid("%s holds no certificate in PEM", paths.issuer);
  } else if (X509_self_signed(chain.back().get(), 1) == 1) {
    loaded.trusted = ToPem(chain.back());
  }
  return loaded;
}

}  // namespace

std::string DefaultKeysFolder() {
  const std::string config =
      GetEnv("XDG_CONFIG_HOME").value_or(GetEnv("HOME").value_or(".") + "/.config");
  return GetEnv("SUMMARYD_KEYS").value_or(config + "/summaryd");
}

absl::Status MakeKeysFolder(const std::string& keys) {
  std::error_code error;
  if (fs::create_directories(keys, error)) chmod(keys.c_str(), 0700);
  return error ? SystemError("create", keys, error.value()) : absl::OkStatus();
}

absl::StatusOr<Certificate> LoadCertificate(const std::string& keys) {
  Paths paths = Paths::In(keys);
  const auto is_there = [](const std::string& path) {
    std::error_code ignored;
    return fs::exists(fs::symlink_status(path, ignored));
  };
  if (!is_there(paths.issuer)) paths.issuer.clear();
  absl::StatusOr<Certificate> loaded = Load(paths);
  // A link that leads nowhere must not be replaced by a new certificate.
  if (absl::IsNotFound(loaded.status()) && is_there(paths.chain))
    return Invalid("%s", loaded.status().message());
  return loaded;
}

absl::Status MakeCertificate(const std::string& keys) {
  const Owned<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const Owned<X509> certificate(X509_new(), X509_free);
  X509* const x509 = certificate.get();
  const std::string subject = "summaryd " + Hex(RandomId());
  const Owned<X509_EXTENSION> names(X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name,
                                                        (std::string("DNS:") + kOwnName).c_str()),
                                    X509_EXTENSION_free);
  // It starts a month back, for hosts whose clocks are wrong.
  const bool made =
      key && X509_set_version(x509, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(x509), RandomId()) == 1 &&
      X509_gmtime_adj(X509_getm_notBefore(x509), -30 * kDaySeconds) != nullptr &&
      X509_gmtime_adj(X509_getm_notAfter(x509), 3653 * kDaySeconds) != nullptr &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(x509), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(subject.c_str()), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(x509, X509_get_subject_name(x509)) == 1 &&
      X509_set_pubkey(x509, key.get()) == 1 && X509_add_ext(x509, names.get(), -1) == 1 &&
      X509_sign(x509, key.get(), EVP_sha256()) > 0;
  if (!made) return absl::InternalError("OpenSSL cannot make a certificate");
  const Paths paths = Paths::In(keys);
  SUMMARYD_RETURN_IF_ERROR(WritePrivateFile(
      paths.key, ToPem([&](BIO* out) {
        PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
      })));
  std::error_code ignored;
  fs::remove(paths.issuer, ignored);
  return WritePrivateFile(paths.chain, ToPem(certificate));
}

absl::Status AdoptCertificate(const std::string& keys, const std::string& chain,
                              const std::string& key, const std::string& issuer) {
  SUMMARYD_RETURN_IF_ERROR(Load({.chain = chain, .key = key, .issuer = issuer}).status());
  const Paths paths = Paths::In(keys);
  for (const auto& [given, link] : {std::pair(chain, paths.chain), std::pair(key, paths.key),
                                    std::pair(issuer, paths.issuer)}) {
    std::error_code error;
    if (fs::equivalent(given, link, error)) continue;
    // Never replace a key that is a regular file, because it could not be made again.
    if (fs::is_regular_file(fs::symlink_status(link, error)))
      fs::rename(link, link + ".old-" + Hex(RandomId()).substr(0, 8), error);
    fs::remove(link, error);
    if (!given.empty()) fs::create_symlink(fs::absolute(given), link, error);
    if (error) return SystemError("link", link, error.value());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ServerName(const Certificate& certificate, const std::string& host) {
  const std::vector<Owned<X509>> chain = ParseCertificates(certificate.chain);
  for (const std::string& name : {host, std::string(kOwnName)}) {
    if (X509_check_host(chain[0].get(), name.c_str(), 0, 0, nullptr) == 1 ||
        X509_check_ip_asc(chain[0].get(), name.c_str(), 0) == 1) {
      return name;
    }
  }
  return Invalid("the certificate is not for %s; give --address with a name that it is for",
                 Quoted(host));
}

}  // namespace summaryd
