// Reads the sections of a config file. Each function reports mistakes through its table.
#pragma once

#include <string>
#include <vector>

#include "summaryd/config/table.h"

namespace summaryd {

// The environment that a config's `_env` keys are looked up in.
struct Variables {
  const Environment* available;
  Environment used;
  std::vector<Complaint> unset;
};

// `folder` holds the file.
Receiver ReadReceiver(const Table& table, const Config& config, const std::string& folder,
                      Variables& variables);

// One rule for each of the table's conditions. `number` counts the file's rules, from 1.
std::vector<Rule> ReadRules(const Table& table, size_t number, const Config& config);

Duration ReadRepeat(const Table& table, Duration otherwise);

}  // namespace summaryd
