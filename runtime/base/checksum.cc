#include "runtime/base/checksum.h"

#include <isa-l/crc.h>
#include <isa-l/crc64.h>
#include <sys/random.h>
#include <unistd.h>

#include <cstring>

#include "absl/strings/str_format.h"
#include "runtime/base/clock.h"

namespace summaryd {

#ifdef __x86_64__
namespace {

// ISA-L takes longer to start than this takes for the whole of a scalar's record.
[[gnu::target("sse4.2")]] uint32_t ShortCrc32c(std::string_view bytes, uint32_t seed) {
  uint64_t crc = ~seed;
  for (uint64_t word = 0; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    crc = __builtin_ia32_crc32di(crc, word);
  }
  for (const char byte : bytes) crc = __builtin_ia32_crc32qi(crc, byte);
  return ~static_cast<uint32_t>(crc);
}

}  // namespace
#endif

uint32_t Crc32c(std::string_view bytes, uint32_t seed) {
#ifdef __x86_64__
  if (bytes.size() <= 256 && __builtin_cpu_supports("sse4.2")) return ShortCrc32c(bytes, seed);
#endif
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
