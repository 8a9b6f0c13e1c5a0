// A stream's files, read as a Shipper reads them. The input serves as each file in turn.
#include <fstream>

#include "runtime/spool/root.h"
#include "runtime/spool/stream_reader.h"
#include "summaryd/daemon/requests.h"
#include "summaryd/shipper/batch.h"
#include "tests/fuzz/fuzzing.h"
#include "tests/support/temp_dir.h"

namespace summaryd {
namespace {

// That of the fixture, whose files are the seeds: checksums depend on it.
constexpr uint64_t kStream = 0xc84f16eac53242f4;

// Valid frames, which mutation alone rarely finds, around pieces of the input.
std::string Framed(std::string_view input) {
  std::string segment;
  while (input.size() >= 2) {
    const uint64_t sequence = static_cast<uint8_t>(input[0]) % 32;
    const std::string_view record = input.substr(2, static_cast<uint8_t>(input[1]));
    std::string frame(spool::FrameBytes(std::max<size_t>(record.size(), 8)), '\0');
    if (record.size() == 1) {
      spool::WriteGapFrame(frame.data(), kStream, static_cast<uint8_t>(record[0]) % 32, sequence);
    } else {
      spool::WriteRecordFrame(frame.data(), kStream, sequence, record);
    }
    segment += frame;
    input.remove_prefix(2 + record.size());
  }
  return segment;
}

}  // namespace

void Fuzz(std::string_view input) {
  static const TempDir kRoot;
  static const auto kJob = spool::JobDir::Join(spool::JobPath(kRoot.path(), 1), 0).value();
  const std::string path = spool::StreamPath(kJob->path(), kStream);
  std::filesystem::create_directory(path);
  const auto put = [&](const char* name, std::string_view bytes) {
    std::filesystem::remove(path + "/" + name);
    std::ofstream(path + "/" + name) << bytes;
  };
  put("header", input);
  put("control", input);
  put("data-0000000001-1", input);
  put("data-0000000002-9", spool::EncodePreamble("header") + Framed(input));

  const absl::StatusOr<spool::StreamReader> stream = spool::StreamReader::Open(kJob, kStream);
  if (!stream.ok()) return;
  const spool::StreamControl& control = stream->control();
  Require(control.exit.Load().size() <= 1024 && control.last_error.Load().size() <= 512);
  const spool::LaneExtent extent = {
      .committed = control.committed[spool::Lane::kData].Load(),
      .dropped_through = control.dropped_through[spool::Lane::kData].Load(),
      .final = true};
  spool::LaneReader lane = stream->Unsynced(spool::Lane::kData);
  Batch batch;
  uint64_t last = lane.last();
  while (const std::optional<spool::Entry> entry = lane.Next(extent).value()) {
    Require(entry->first_sequence == last + 1 && entry->sequence >= entry->first_sequence);
    last = entry->sequence;
    batch.Add(*entry);
  }
  Require(last >= extent.committed);
  Require(ParseShipRequest(std::move(batch).Finish({})).ok());
}

}  // namespace summaryd
