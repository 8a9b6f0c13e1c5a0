// The config of a job with no address, which its helper's embedded daemon applies.
#pragma once

#include "summaryd/config/config_file.h"
#include "summaryd/v1/records.pb.h"

namespace summaryd {

// The job's own helper reads the file with its own environment, which is the job's, and saves both
// in the job's folder of the spool. A helper that has adopted the job uses what was saved, because
// its own environment is another job's.
//
// If nothing was saved, each receiver that needs a variable `awaits_settings`. With
// `trust_environment` the user has vouched for this process's environment, which is then used.
LoadedConfig LoadJobConfig(const v1::StreamHeader& stream, bool trust_environment);

}  // namespace summaryd
