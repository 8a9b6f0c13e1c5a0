#pragma once

#include <memory>
#include <string>

#include "summaryd/shipper/shipper.h"

namespace summaryd::cli {

// Runs a Shipper in this process, with an embedded daemon for the streams that have no address,
// until it is done or SIGTERM has drained it. Changes the working directory.
ShippingReport ShipFromThisProcess(Shipper::Options options);

}  // namespace summaryd::cli
