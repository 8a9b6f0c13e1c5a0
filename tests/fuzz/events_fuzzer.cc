// Other writers' event files, as `attach`, `check` and the data provider read them.
#include "runtime/base/text.h"
#include "summaryd/alerts/incident_book.h"
#include "summaryd/alerts/story.h"
#include "summaryd/events/framing.h"
#include "summaryd/follow/file_judge.h"
#include "summaryd/provider/values.h"
#include "tests/fuzz/fuzzing.h"
#include "tests/support/records.h"

namespace summaryd {
namespace {

std::string Framed(std::string_view payload) {
  std::string frame = std::string(kFrameHeaderBytes, '\0').append(payload).append(4, '\0');
  SealFrame(frame.data(), payload.size());
  return frame;
}

// Where the events end, when the file arrives in two pieces.
std::vector<uint64_t> Read(std::string_view file, size_t cut) {
  FrameScanner scanner;
  v1::AttachPosition position;
  FileJudge judge(position);
  std::vector<uint64_t> ends;
  std::vector<v1::Record> facts;
  std::vector<v1::Record> values;
  for (const size_t size : {cut, file.size()}) {
    scanner.Scan(
        file.substr(0, size).substr(scanner.offset()),
        EventsOfFrames([&](const Event& event, uint64_t begin, uint64_t end) {
          judge.Observe(event, begin, facts, &values);
          ends.push_back(end);
          if (const auto value = ValueAt(event, 0)) {
            Require(IsUtf8(MetadataOf(*value).plugin_data().plugin_name()));
            Require(!value->has_histo() || TensorOf(*value).double_val_size() % 3 == 0);
            Require(!value->has_image() || BlobsOf(*value).size() == 3);
          }
          Event mirrored;
          Require(ParseEvent(event.stock, mirrored) || event.stock.size() + 16 < end - begin);
        }),
        [&](uint64_t offset, std::string_view) { Require(offset < size); });
    Require(scanner.offset() <= size);
    judge.Save(position);
    judge = FileJudge(position);
  }
  IncidentBook book;
  for (const v1::Record& fact : facts) book.Apply(HeaderOf(1), fact, {});
  for (const v1::Incident& incident : book.index().incidents())
    Require(IsUtf8(Story(incident, {})));
  return ends;
}

}  // namespace

// The input is a payload, since no mutation finds a checksum, and then bytes of the file.
void Fuzz(std::string_view input) {
  const std::string file =
      Framed(input) + std::string(input) + Framed(input.substr(input.size() / 2));
  Require(Read(file, 0) == Read(file, input.size() * 7 % file.size()));
}

}  // namespace summaryd
