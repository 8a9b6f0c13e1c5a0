// `summaryd token`.
#include <sys/file.h>

#include <filesystem>
#include <iostream>

#include "runtime/base/credentials.h"
#include "runtime/base/names.h"
#include "runtime/base/text.h"
#include "summaryd/access/access.h"
#include "summaryd/access/reader_address.h"
#include "summaryd/alerts/render.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/table.h"

namespace summaryd::cli {
namespace {

const char* RightsOf(const Token& token) {
  if (token.admin) return "admin";
  return token.read ? "read" : "write";
}

absl::Status List(const Tokens& tokens) {
  SUMMARYD_ASSIGN_OR_RETURN(const std::vector<Token> all, tokens.List());
  std::vector<TablePrinter::Row> rows = {{"ID", "NAME", "RUNS", "MAY", "MADE", "STATE"}};
  for (const Token& token : all) {
    rows.push_back({token.id, token.name.empty() ? "-" : Printable(token.name),
                    token.prefix.empty() ? "any" : Printable(token.prefix + "/"), RightsOf(token),
                    Timestamp(token.created_unix_seconds), token.revoked ? "revoked" : "in force"});
  }
  if (all.empty()) {
    std::cout << "There is no token.\n";
  } else {
    TablePrinter().Print(rows);
  }
  return absl::OkStatus();
}

absl::StatusOr<Certificate> FindOrMakeCertificate(const TokenFlags& flags,
                                                  const std::string& keys) {
  SUMMARYD_RETURN_IF_ERROR(MakeKeysFolder(keys));
  // Lock the folder, or two commands at once could each make a certificate.
  const Fd folder(open(keys.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  flock(folder.get(), LOCK_EX);
  if (!flags.cert.empty()) {
    SUMMARYD_RETURN_IF_ERROR(AdoptCertificate(keys, flags.cert, flags.key, flags.ca));
    Tell("linked the certificate into " + keys + "; a running daemon needs a restart to use it");
  } else if (absl::IsNotFound(LoadCertificate(keys).status())) {
    SUMMARYD_RETURN_IF_ERROR(MakeCertificate(keys));
    Tell("made a certificate in " + keys);
  }
  return LoadCertificate(keys);
}

absl::Status Make(const TokenFlags& flags, const std::string& keys, const Tokens& tokens) {
  Credentials credentials;
  credentials.address = flags.address.empty() ? HostName() : flags.address;
  if (credentials.address.find(':') == std::string::npos) credentials.address += ":7006";
  SUMMARYD_RETURN_IF_ERROR(CheckAddress(credentials.address));
  const std::string host(HostOf(credentials.address));
  if (IsAnyHost(host) || host == "unix")
    return Invalid("--address is where jobs reach the daemon, such as %s:7006", HostName());
  Token token;
  token.name = flags.name;
  token.address = credentials.address;
  token.admin = flags.admin;
  token.read = flags.read;
  if (!flags.prefix.empty()) {
    if (flags.prefix.find('*') != std::string::npos)
      return Invalid("--prefix is a folder of runs, such as team-a, and no glob");
    SUMMARYD_ASSIGN_OR_RETURN(const RunName prefix, RunName::Parse(flags.prefix));
    token.prefix = prefix.path();
  }
  std::error_code ignored;
  if (flags.output != "-" && std::filesystem::exists(flags.output, ignored))
    return Invalid("%s exists already; choose another --output", Quoted(flags.output));

  SUMMARYD_ASSIGN_OR_RETURN(const Certificate certificate, FindOrMakeCertificate(flags, keys));
  if (!certificate.expired.empty())
    Tell("warning: the certificate expired on " + certificate.expired);
  credentials.trusted = certificate.trusted;
  SUMMARYD_ASSIGN_OR_RETURN(credentials.server_name, ServerName(certificate, host));
  SUMMARYD_ASSIGN_OR_RETURN(credentials.token, tokens.Add(token));
  if (flags.output == "-") {
    std::cout << FormatCredentials(credentials);
    return absl::OkStatus();
  }
  const std::string path = flags.output.empty() ? "summaryd-" + token.id + ".json" : flags.output;
  if (absl::Status status = WritePrivateFile(path, FormatCredentials(credentials)); !status.ok()) {
    tokens.Revoke(token.id).IgnoreError();
    return status;
  }
  const std::string port = credentials.address.substr(credentials.address.rfind(':'));
  std::cout << "Token " << token.id << " for " << credentials.address << " is in " << path
            << ". Keep it secret.\n"
            << "Here:               summaryd serve --logdir logs "
            << (IsLoopback(host) ? "--tls --listen 127.0.0.1" : "--listen 0.0.0.0") << port
            << (flags.keys.empty() ? "" : " --keys " + flags.keys) << "\n"
            << (flags.read ? "Where you look:     " : "On the job's host:  ")
            << "SUMMARYD_CREDENTIALS=" << std::filesystem::path(path).filename().string()
            << (flags.read ? " summaryd tensorboard\n" : " python train.py\n");
  return absl::OkStatus();
}

absl::Status Revoke(const Tokens& tokens, const std::string& which) {
  SUMMARYD_ASSIGN_OR_RETURN(const Token token, tokens.Revoke(which));
  std::cout << "Revoked token " << token.id << ".\n";
  return absl::OkStatus();
}

}  // namespace

int ManageTokens(const TokenFlags& flags) {
  const std::string keys = flags.keys.empty() ? DefaultKeysFolder() : flags.keys;
  const Tokens tokens(keys);
  absl::Status status;
  if (!flags.revoke.empty()) {
    status = Revoke(tokens, flags.revoke);
  } else {
    status = flags.list ? List(tokens) : Make(flags, keys, tokens);
  }
  return status.ok() ? 0 : Fail(status);
}

}  // namespace summaryd::cli
