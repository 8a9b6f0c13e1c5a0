// The sections of a config file. Each reader complains to its table of what is wrong.
#pragma once

#include <string>
#include <vector>

#include "summaryd/config/table.h"

namespace summaryd {

// `folder` holds the file. Environment variables that are not set go to `unset`.
Receiver ReadReceiver(const Table& table, const Config& config, const std::string& folder,
                      std::vector<Complaint>& unset);

// One rule for each of the table's conditions. `number` counts the file's rules, from 1.
std::vector<Rule> ReadRules(const Table& table, size_t number, const Config& config);

Duration ReadRepeat(const Table& table, Duration otherwise);

}  // namespace summaryd
