// The public JSON form of an incident, as docs/alerts.md describes it.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "summaryd/v1/storage.pb.h"

namespace summaryd {

using Json = nlohmann::ordered_json;

inline Json OrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json ToJson(const v1::Incident& incident);
Json ToJson(const google::protobuf::RepeatedPtrField<v1::Sample>& samples);

// Always valid, and all ASCII, so that it is harmless on a terminal. By default, one line.
std::string Dump(const Json& json, int indent = -1);

}  // namespace summaryd
