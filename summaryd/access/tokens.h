// Tokens, each a file in the keys folder that holds its hash.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/clock.h"
#include "runtime/base/mutex.h"

namespace summaryd {

struct Token {
  // Whether its rights reach the run, whose name is in normal form.
  bool Covers(std::string_view run) const;

  std::string id;  // 8 hex digits, with which the secret starts.
  std::string name;
  std::string prefix;   // A run name in normal form. Empty: any run.
  std::string address;  // Where its holder reaches the daemon. Empty: not recorded.
  bool admin = false;
  bool read = false;  // It may read, and not write.
  bool revoked = false;
  double created_unix_seconds = 0;
  std::string sha256;
};

// Thread-safe.
class Tokens {
 public:
  explicit Tokens(const std::string& keys) : folder_(keys + "/tokens") {}

  // Fills in the rest of `token`, and returns its secret, which is stored nowhere.
  absl::StatusOr<std::string> Add(Token& token) const;
  // Oldest first.
  absl::StatusOr<std::vector<Token>> List() const;
  // Takes an id, or the name of one token in force.
  absl::StatusOr<Token> Revoke(const std::string& which) const;

  // Unauthenticated, with the cause, unless the secret is of a token in force. Sees a revocation
  // within a second.
  absl::StatusOr<Token> Check(std::string_view secret);

 private:
  absl::StatusOr<Token> Read(const std::string& id) const;
  absl::Status Write(const Token& token) const;

  std::string folder_;
  Mutex mutex_;
  std::map<std::string, std::pair<Instant, Token>> recent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace summaryd
