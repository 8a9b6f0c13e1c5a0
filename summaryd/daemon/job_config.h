// A job's own config, as its helper loads it.
#pragma once

#include <string>

#include "summaryd/notify/policies.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

struct JobConfig {
  Config config;        // With the receiver for the job's webhook.
  std::string problem;  // What is wrong with the config, for people. Empty if nothing is.
};

struct JobPolicy {
  std::string key;      // For Policies::Get().
  std::string problem;  // As above.
};

// Loads the config of the stream's job.
//
// The job's own helper reads the file with its own environment, which is the job's, and saves both
// in the job's folder of the spool. A helper that has adopted the job uses what was saved, because
// its own environment is another job's.
//
// If nothing was saved, each receiver that needs a variable `awaits_settings`. With
// `trust_environment` the user has vouched for this process's environment, which is then used.
JobConfig LoadJobConfig(const v1::StreamHeader& stream, bool trust_environment);

// For the embedded daemon: does the same, and puts the config in force.
JobPolicy SetJobPolicy(const v1::StreamHeader& stream, bool trust_environment, Policies& policies);

}  // namespace summaryd
