#pragma once

#include <memory>

#include "summaryd/provider/reads.h"

namespace summaryd {

// The port on 127.0.0.1 from which TensorBoard reads. TensorBoard can send no token, so the port
// takes connections only from this process's user.
class ViewerPort {
 public:
  static absl::StatusOr<std::unique_ptr<ViewerPort>> Open(Reads reads);
  virtual ~ViewerPort() = default;

  virtual int port() const = 0;
};

}  // namespace summaryd
