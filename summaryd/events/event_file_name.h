#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace summaryd {

// As TensorBoard decides it.
bool IsEventFile(std::string_view name);
bool IsOurEventFile(std::string_view name);

// A name that sorts after every event file in `existing`, whatever the clock says: TensorBoard's
// Python loader never goes back to an earlier name.
std::string NextEventFileName(const std::vector<std::string>& existing, int64_t unix_seconds,
                              std::string_view host, std::string_view suffix);

}  // namespace summaryd
