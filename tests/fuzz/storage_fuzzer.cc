// Journals, indexes and event files, as a daemon recovers them.
#include "runtime/base/text.h"
#include "summaryd/alerts/incident_book.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/alerts/journal.h"
#include "summaryd/alerts/render.h"
#include "summaryd/alerts/story.h"
#include "summaryd/events/framing.h"
#include "summaryd/notify/payloads.h"
#include "summaryd/store/folder.h"
#include "tests/fuzz/fuzzing.h"
#include "tests/support/fake_disk.h"
#include "tests/support/records.h"

namespace summaryd {
namespace {

// The input itself, and the input as the payload of a valid frame.
template <typename Message>
std::string WithAFrame(std::string_view input) {
  std::string bytes;
  if (Message message; message.ParseFromString(std::string(input))) AppendFrame(message, bytes);
  return bytes.append(input);
}

}  // namespace

void Fuzz(std::string_view input) {
  JournalReader reader;
  reader.Read(WithAFrame<v1::JournalEntry>(input), "journal");
  IncidentBook book;
  for (const v1::Incident& incident : reader.Incidents()) book.index().Add(incident);
  book.jobs().Connect(HeaderOf(1, 0), 0);
  book.Apply(HeaderOf(1, 0), NanFinding(1, 0), {});
  book.Apply(HeaderOf(1, 0), ExitAt(0, v1::Exit::KIND_DIED), {});
  for (const v1::Incident& incident : book.index().incidents()) {
    Require(IsUtf8(Story(incident, {}) + AlertLine(incident) + AlertMarkdown(incident)));
    std::vector<Message> one(1);
    one[0].incident = incident;
    for (const std::string& json :
         {SlackPayload({}, one), DiscordPayload({}, one), PagerDutyPayload({}, one[0]),
          AlertmanagerPayload({}, one, 0)}) {
      Require(Json::accept(json));
    }
  }

  FakeDisk disk;
  disk.Put("/run/events.out.tfevents.1.summaryd.0", WithAFrame<tb::Event>(input));
  disk.Put("/run/.summaryd-index", WithAFrame<v1::FolderIndex>(input));
  const std::unique_ptr<Folder> folder =
      Folder::Open(disk, {.root = "/run", .relative = ""}).value();
  Require(folder->Join(HeaderOf(1)).ok() && folder->Close().ok());
}

}  // namespace summaryd
