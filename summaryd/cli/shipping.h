#pragma once

#include <memory>
#include <string>

#include "summaryd/shipper/shipper.h"

namespace summaryd::cli {

// Runs a Shipper in this process, with an embedded daemon for the streams that have no address,
// until it is done or SIGTERM has drained it. Afterwards notifications that failed get
// `retry_time`. Changes the working directory.
// `trust_environment` is as in DaemonOptions.
ShippingReport ShipFromThisProcess(Shipper::Options options, Duration retry_time,
                                   bool trust_environment = false);

}  // namespace summaryd::cli
