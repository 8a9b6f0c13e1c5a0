#include "summaryd/alerts/journal.h"

#include "summaryd/events/framing.h"
#include "tests/support/fake_disk.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

v1::Incident Entry(const std::string& id, uint64_t revision, uint64_t member = 1) {
  v1::Incident incident;
  incident.set_id(id);
  incident.set_revision(revision);
  incident.set_severity(v1::Incident::SEVERITY_WARNING);
  incident.add_members()->set_stream_id(member);
  return incident;
}

class JournalTest : public testing::Test {
 protected:
  JournalReader ReadAll() {
    JournalReader reader;
    reader.ReadFolder(disk_, location_);
    return reader;
  }

  FakeDisk disk_;
  Location location_ = {.root = "/run", .relative = ""};
  JournalWriter writer_{disk_, [this] { return location_; }};
};

TEST_F(JournalTest, MergesTheJournalsOfSeveralDaemonsAfterAPowerCut) {
  ASSERT_OK(JournalWriter(disk_, [this] { return location_; }).Append({Entry("a", 2, 20)}));
  ASSERT_OK(writer_.Append({Entry("a", 1, 10), Entry("b", 1)}));
  disk_.Reboot();
  const std::vector<v1::Incident> incidents = ReadAll().Incidents();
  ASSERT_EQ(incidents.size(), 2);
  EXPECT_EQ(incidents[0].revision(), 2);
  EXPECT_EQ(incidents[0].members_size(), 2);
}

TEST_F(JournalTest, DamageToAnyByteCostsAtMostItsOwnEntry) {
  ASSERT_OK(writer_.Append({Entry("a", 1), Entry("b", 1), Entry("c", 1)}));
  const std::string bytes = disk_.FilesIn("/run").begin()->second;
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string damaged = bytes;
    damaged[i] ^= 0x40;
    JournalReader reader;
    reader.Read(damaged, "journal");
    EXPECT_GE(reader.Incidents().size(), 2) << i;
    EXPECT_THAT(reader.problems(), ElementsAre(HasSubstr("in 1 place"))) << i;
  }
}

TEST_F(JournalTest, GoesOnInANewFileAfterATornWriteButNotAfterNone) {
  for (const uint64_t free_bytes : {0, 0, 0, 30}) {
    disk_.SetFreeBytes(free_bytes);
    EXPECT_THAT(writer_.Append({Entry("a", 1)}), FailsWith("No space"));
  }
  disk_.SetFreeBytes(std::nullopt);
  ASSERT_OK(writer_.Append({Entry("a", 2)}));
  EXPECT_EQ(disk_.FilesIn("/run").size(), 2);
  EXPECT_EQ(ReadAll().Incidents().size(), 1);
}

TEST_F(JournalTest, SaysSoOfALaterFormat) {
  v1::JournalEntry entry;
  entry.set_format_version(kJournalFormatVersion + 1);
  std::string bytes;
  AppendFrame(entry, bytes);
  disk_.Put("/run/.summaryd-incidents.1", bytes);
  EXPECT_THAT(ReadAll().problems(), ElementsAre(HasSubstr("has journal format 2")));
}

}  // namespace
}  // namespace summaryd
