#include "summaryd/access/access.h"

#include "absl/strings/match.h"
#include "runtime/base/names.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {

Caller::Caller(const Access& access, std::string_view authorization) : access_(&access) {
  const std::string scheme = "Bearer ";
  if (absl::StartsWithIgnoreCase(std::string(authorization), scheme))
    secret_ = authorization.substr(scheme.size());
}

absl::StatusOr<Token> Caller::Identify() const {
  if (access_ != nullptr && access_->mode == Access::Mode::kTls)
    return access_->tokens->Check(secret_);
  if (access_ != nullptr && access_->mode == Access::Mode::kLocal) {
    return absl::PermissionDeniedError(
        "this daemon takes calls only from its own user and root, on its own host. For other "
        "users, "
        "tunnels, proxies and containers, start it with --tls and give each a `summaryd token`");
  }
  Token anyone;
  anyone.admin = access_ == nullptr;
  return anyone;
}

std::string Caller::Name() const {
  if (access_ == nullptr) return user_;
  const Token token = Identify().value_or(Token());
  return "token " + token.id + (token.name.empty() ? "" : " (" + token.name + ")");
}

absl::Status Caller::MayWrite(const std::string& run) const {
  if (access_ == nullptr) return absl::OkStatus();
  SUMMARYD_ASSIGN_OR_RETURN(const Token token, Identify());
  if (token.read) return absl::PermissionDeniedError("token " + token.id + " may only read");
  SUMMARYD_ASSIGN_OR_RETURN(const RunName name, RunName::Parse(run));
  if (token.Covers(name.path())) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat("token %s may write only to runs under %s",
                                                     token.id, Quoted(token.prefix + "/")));
}

absl::StatusOr<Token> Caller::MayRead() const {
  SUMMARYD_ASSIGN_OR_RETURN(Token token, Identify());
  if (token.admin || token.read) return token;
  if (access_->mode != Access::Mode::kTls) return MayAdminister();
  return absl::PermissionDeniedError(
      "reading needs a token from `summaryd token --read`. A job's token may only `explain` an "
      "incident of its own runs, by the full id");
}

absl::StatusOr<Token> Caller::MayExplain(bool has_full_id) const {
  return has_full_id && access_ != nullptr && access_->mode == Access::Mode::kTls ? Identify()
                                                                                  : MayRead();
}

absl::Status Caller::MayAdminister() const {
  SUMMARYD_ASSIGN_OR_RETURN(const Token token, Identify());
  if (token.admin) return absl::OkStatus();
  return absl::PermissionDeniedError(
      access_->mode == Access::Mode::kTls
          ? "this needs a token from `summaryd token --admin`, or the daemon's Unix socket"
          : "this needs the daemon's Unix socket, so ask on its host, as its user");
}

}  // namespace summaryd
