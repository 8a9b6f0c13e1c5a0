// Protocol buffer fields written straight into a buffer that is known to have room, for the scalar
// paths. Each returns the end of what it wrote.
#pragma once

#include <cstdint>
#include <cstring>
#include <protozero/types.hpp>
#include <protozero/varint.hpp>

namespace summaryd {

inline char* PutKey(char* out, uint32_t field, protozero::pbf_wire_type type) {
  return out + protozero::add_varint_to_buffer(out, (field << 3U) | static_cast<uint32_t>(type));
}

inline char* PutVarint(char* out, uint32_t field, protozero::pbf_wire_type type, uint64_t value) {
  out = PutKey(out, field, type);
  return out + protozero::add_varint_to_buffer(out, value);
}

template <typename Number>
char* PutFixed(char* out, uint32_t field, Number value) {
  using enum protozero::pbf_wire_type;
  out = PutKey(out, field, sizeof value == 8 ? fixed64 : fixed32);
  std::memcpy(out, &value, sizeof value);
  return out + sizeof value;
}

}  // namespace summaryd
