#pragma once

#include <string>

namespace summaryd {

// If the glob looks like a regular expression or a list, says so and what to write instead, in
// words that follow the glob's name. Empty for an ordinary glob.
std::string AdviceOnGlob(const std::string& glob);

}  // namespace summaryd
