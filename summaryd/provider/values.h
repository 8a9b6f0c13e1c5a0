// Converts the values of event files to the forms in which TensorBoard's plugins take them.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "summaryd/events/event_reader.h"

namespace summaryd {

// One of the event's values. An event with a graph has that as its value 0.
std::optional<tb::Summary::Value> ValueAt(const Event& event, size_t index);

// Returns the metadata of a series, given its first value. The class stays unknown if no plugin
// takes it.
tb::SummaryMetadata MetadataOf(const tb::Summary::Value& value);

tb::TensorProto TensorOf(tb::Summary::Value value);

std::vector<std::string> BlobsOf(tb::Summary::Value value);

}  // namespace summaryd
