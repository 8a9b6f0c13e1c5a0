// The config of a job with no address, which its helper's embedded daemon applies.
#pragma once

#include <string>

#include "summaryd/notify/policies.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

struct JobPolicy {
  std::string key;      // For Policies::Get().
  std::string problem;  // What is wrong with the config, for people. Empty if nothing is.
};

// Loads the config of the stream's job, and puts it in force.
//
// The job's own helper reads the file with its own environment, which is the job's, and saves both
// in the job's folder of the spool. A helper that has adopted the job uses what was saved, because
// its own environment is another job's.
//
// If nothing was saved, each receiver that needs a variable `awaits_settings`. With
// `trust_environment` the user has vouched for this process's environment, which is then used.
JobPolicy SetJobPolicy(const v1::StreamHeader& stream, bool trust_environment, Policies& policies);

}  // namespace summaryd
