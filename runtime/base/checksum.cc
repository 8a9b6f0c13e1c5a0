#include "runtime/base/checksum.h"

#include <isa-l/crc.h>
#include <isa-l/crc64.h>
#include <sys/random.h>
#include <unistd.h>

#include "absl/strings/str_format.h"
#include "runtime/base/clock.h"

namespace summaryd {

uint32_t Crc32c(std::string_view bytes, uint32_t seed) {
  // ISA-L only reads the buffer, though its signature does not say so.
  auto* data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
  return ~crc32_iscsi(data, static_cast<int>(bytes.size()), ~seed);
}

uint64_t StableHash(std::string_view bytes) {
  return crc64_ecma_refl(0, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

uint64_t RandomId() {
  uint64_t id = 0;
  if (getrandom(&id, sizeof id, GRND_NONBLOCK) != sizeof id) {
    id = StableHash(absl::StrFormat("%d %d", getpid(), Now().time_since_epoch().count()));
  }
  return id == 0 ? 1 : id;
}

std::string Hex(uint64_t id) { return absl::StrFormat("%016x", id); }

}  // namespace summaryd
