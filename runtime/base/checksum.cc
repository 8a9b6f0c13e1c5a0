#include "runtime/base/checksum.h"

#include <isa-l/crc.h>
#include <isa-l/crc64.h>
#include <sys/random.h>
#include <unistd.h>

#include <cstring>
#include <memory>

#include "absl/strings/str_format.h"
#include "runtime/base/clock.h"

namespace summaryd {

namespace {

#ifdef __x86_64__
// For a short record, ISA-L's set-up costs more than the checksum. `./dev bench codecs` measures
// it.
constexpr size_t kShortBytes = 200;
const bool kHasCrcInstruction = []() noexcept -> bool {
  __builtin_cpu_init();
  return __builtin_cpu_supports("sse4.2");
}();

template <typename Word>
Word Take(std::string_view& bytes) {
  Word word = 0;
  std::memcpy(&word, std::to_address(bytes.begin()), sizeof word);
  bytes.remove_prefix(sizeof word);
  return word;
}

__attribute__((target("sse4.2"))) uint32_t ShortCrc(std::string_view bytes, uint32_t crc) {
  while (bytes.size() >= 8) crc = __builtin_ia32_crc32di(crc, Take<uint64_t>(bytes));
  if (bytes.size() >= 4) crc = __builtin_ia32_crc32si(crc, Take<uint32_t>(bytes));
  if (bytes.size() >= 2) crc = __builtin_ia32_crc32hi(crc, Take<uint16_t>(bytes));
  return bytes.empty() ? crc : __builtin_ia32_crc32qi(crc, Take<uint8_t>(bytes));
}
#endif

}  // namespace

uint32_t Crc32c(std::string_view bytes, uint32_t seed) {
#ifdef __x86_64__
  if (bytes.size() < kShortBytes && kHasCrcInstruction) return ~ShortCrc(bytes, ~seed);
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
