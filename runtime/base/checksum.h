// Checksums and ids. Hashes here are stored on disk, so they never change.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace summaryd {

// CRC-32C (Castagnoli). A `seed` other than 0 continues from an earlier result.
uint32_t Crc32c(std::string_view bytes, uint32_t seed = 0);

// CRC-64/XZ, as a stable hash of names.
uint64_t StableHash(std::string_view bytes);

// Never 0. Draws from the kernel, so forked children get ids of their own.
uint64_t RandomId();

// 16 hex digits.
std::string Hex(uint64_t id);

}  // namespace summaryd
