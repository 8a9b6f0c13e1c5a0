#include "summaryd/store/folder.h"

#include "absl/strings/escaping.h"
#include "summaryd/events/event_file_name.h"
#include "summaryd/events/framing.h"
#include "tests/support/fake_disk.h"
#include "tests/support/records.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using testing::ElementsAre;

constexpr uint64_t kStream = 7;

TEST(FramingTest, WritesTheBytesThatTensorBoardDoes) {
  std::string bytes;
  AppendVersionEvent(1.0, bytes);
  EXPECT_EQ(absl::BytesToHexString(bytes),
            "1800000000000000a37f4b2209000000000000f03f1a0d627261696e2e4576656e743a3286bf577a");
}

TEST(FramingTest, TellsIncompleteFromCorrupt) {
  std::string bytes;
  AppendVersionEvent(1.0, bytes);
  for (size_t i = 0; i < bytes.size(); ++i) {
    EXPECT_EQ(ParseTfRecord(bytes.substr(0, i)).state, ParsedFrame::State::kIncomplete);
    std::string flipped = bytes;
    flipped[i] ^= 1;
    EXPECT_EQ(ParseTfRecord(flipped).state, ParsedFrame::State::kCorrupt);
  }
}

TEST(EventFileNameTest, AlwaysSortsLast) {
  for (const char* other : {"events.out.tfevents.1800000000.zz.1.0",
                            "events.out.tfevents.9999999999.zz", "z.tfevents", "unrelated"}) {
    std::vector<std::string> names = {other};
    for (int i = 0; i < 12; ++i) {
      const std::string name =
          NextEventFileName(names, 1'800'000'000 - i, i % 2 == 0 ? "b" : "a", ".x");
      ASSERT_TRUE(!IsEventFile(names.back()) || name > names.back()) << name;
      ASSERT_TRUE(IsOurEventFile(name) && name.size() < 70) << name;
      names.push_back(name);
    }
  }
}

class FolderTest : public testing::Test {
 protected:
  void Reopen(uint64_t stream_id = kStream) {
    const std::optional<SuspectTail> suspect = folder_ ? folder_->suspect_tail() : std::nullopt;
    folder_.reset();
    folder_ = Must(Folder::Open(disk_, location_, suspect));
    ASSERT_OK(folder_->Join(HeaderOf(stream_id)));
  }

  uint64_t Stored() const { return StoredThrough(folder_->index(), kStream, v1::LANE_DATA); }

  // Writes the steps below `end` that are not yet stored.
  absl::Status WriteUpTo(int64_t end) {
    for (auto step = static_cast<int64_t>(Stored()); step < end; ++step) {
      v1::Record record = ScalarAt(step);
      Must(folder_->Add(record, {.stream_id = kStream, .sequence = record.sequence()}));
    }
    return folder_->Flush();
  }

  std::map<std::string, std::string> EventFiles() {
    auto files = disk_.FilesIn("/run");
    std::erase_if(files, [](const auto& file) { return !IsEventFile(file.first); });
    return files;
  }

  FakeDisk disk_;
  Location location_ = {.root = "/run", .relative = ""};
  std::unique_ptr<Folder> folder_;
};

TEST_F(FolderTest, ASecondDaemonDoesNotGetTheFolder) {
  Reopen();
  EXPECT_EQ(Must(Folder::Open(disk_, location_)), nullptr);
  ASSERT_OK(folder_->Close());
  EXPECT_NE(Must(Folder::Open(disk_, location_)), nullptr);
}

TEST_F(FolderTest, WritesNothingAfterATornRecordWhereverItTears) {
  int64_t end = 0;
  for (uint64_t free_bytes = 0; free_bytes < 200; ++free_bytes) {
    Reopen();
    disk_.SetFreeBytes(free_bytes);
    ASSERT_THAT(WriteUpTo(end += 5), FailsWith("No space"));
    disk_.SetFreeBytes(std::nullopt);
    const auto before = EventFiles();
    ASSERT_THAT(WriteUpTo(end + 1), FailsWith("No space"));
    ASSERT_EQ(EventFiles(), before);
  }
  Reopen();
  ASSERT_OK(WriteUpTo(end));
  EXPECT_EQ(StepsIn(disk_, "/run"), FirstSteps(end));
}

TEST_F(FolderTest, AFullDiskDoesNotGetAFileForEachRetry) {
  disk_.SetFreeBytes(0);
  for (int i = 0; i < 5; ++i) {
    Reopen();
    ASSERT_THAT(WriteUpTo(1), FailsWith("No space"));
  }
  EXPECT_EQ(EventFiles().size(), 1);
}

TEST_F(FolderTest, RecoverySyncsWhatItFinds) {
  Reopen();
  ASSERT_OK(WriteUpTo(10));
  Reopen();
  ASSERT_EQ(Stored(), 10);
  disk_.Reboot();
  EXPECT_EQ(StepsIn(disk_, "/run"), FirstSteps(10));
}

TEST_F(FolderTest, DoesNotTrustWhatAFailedSyncCovered) {
  Reopen();
  ASSERT_OK(WriteUpTo(3));
  ASSERT_OK(folder_->Sync());
  ASSERT_OK(WriteUpTo(6));
  disk_.FailNextSync();
  ASSERT_THAT(folder_->Sync(), FailsWith("I/O error"));
  Reopen();
  ASSERT_EQ(Stored(), 3);
  ASSERT_OK(WriteUpTo(6));
  ASSERT_OK(folder_->Sync());
  disk_.Reboot();
  EXPECT_EQ(StepsIn(disk_, "/run"), FirstSteps(6));
}

TEST_F(FolderTest, TheIndexSavesReadingAndIsRebuiltWithoutLoss) {
  Reopen();
  ASSERT_OK(WriteUpTo(5000));
  ASSERT_OK(folder_->Sync());
  ASSERT_OK(WriteUpTo(5010));
  const uint64_t before = disk_.bytes_read();
  Reopen();
  EXPECT_LT(disk_.bytes_read() - before, 2000);
  ASSERT_EQ(Stored(), 5010);

  disk_.Put("/run/.summaryd-index", "garbage");
  Reopen();
  EXPECT_EQ(Stored(), 5010);
  EXPECT_EQ(folder_->index().tag_kinds().size(), 1);
}

TEST_F(FolderTest, AnIndexOfDeletedFilesIsIgnored) {
  Reopen();
  ASSERT_OK(WriteUpTo(5));
  ASSERT_OK(folder_->Sync());
  disk_.Remove("/run/" + EventFiles().begin()->first);
  EXPECT_THAT(folder_->Check(), FailsWith("was deleted"));
  Reopen();
  EXPECT_EQ(Stored(), 0);
}

TEST_F(FolderTest, OnlyTheAttemptThatClosedAFileAppendsToIt) {
  std::vector<size_t> files;
  for (const uint64_t stream_id : {kStream, kStream, kStream + 1}) {
    Reopen(stream_id);
    ASSERT_OK(folder_->Close());
    files.push_back(EventFiles().size());
  }
  EXPECT_THAT(files, ElementsAre(1, 1, 2));
}

}  // namespace
}  // namespace summaryd
