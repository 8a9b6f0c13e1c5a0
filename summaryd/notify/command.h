#pragma once

#include <atomic>
#include <string>

#include "summaryd/notify/message.h"

namespace summaryd {

// Runs the receiver's program, with no shell, `input` on its stdin and SUMMARYD_EVENT set. When its
// time is up, its whole process group is killed.
Outcome RunCommand(const Receiver& receiver, const std::string& event, const std::string& input,
                   const std::atomic<bool>& cancel);

}  // namespace summaryd
