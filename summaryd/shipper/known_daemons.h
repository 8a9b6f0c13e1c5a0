// The daemons that this user's jobs have sent to, as files in the spool's root. With them,
// `summaryd explain` works in a shell that lacks the job's variables.
#pragma once

#include <string>
#include <vector>

#include "summaryd/shipper/transport.h"

namespace summaryd {

void RememberDaemon(const std::string& root, const Endpoint& endpoint);

// The last few, the latest first.
std::vector<Endpoint> KnownDaemons();

}  // namespace summaryd
