#include <fstream>
#include <random>

#include "runtime/base/limits.h"
#include "runtime/spool/root.h"
#include "runtime/spool/stream_reader.h"
#include "runtime/spool/stream_writer.h"
#include "tests/support/temp_dir.h"
#include "tests/support/testing.h"

namespace summaryd::spool {
namespace {

using testing::ElementsAre;

constexpr uint64_t kStream = 7;

class SpoolTest : public testing::Test {
 protected:
  bool Append(const std::string& record, Weight weight = Weight::kSmall) {
    return writer_->lane(weight).Append(record, weight);
  }

  // Each record as itself, and each range as "dropped 3-4" or "damaged 3-4".
  std::vector<std::string> Read(LaneReader& lane) {
    const LaneExtent extent = {
        .committed = reader_.control().committed[Lane::kData].Load(),
        .dropped_through = reader_.control().dropped_through[Lane::kData].Load(),
        .final = reader_.WriterEnded()};
    std::vector<std::string> entries;
    while (const std::optional<Entry> entry = Must(lane.Next(extent))) {
      entries.push_back(
          entry->kind == Entry::Kind::kRecord
              ? std::string(entry->record)
              : absl::StrFormat("%s %d-%d",
                                entry->kind == Entry::Kind::kDropped ? "dropped" : "damaged",
                                entry->first_sequence, entry->sequence));
    }
    return entries;
  }

  std::vector<std::string> ReadUnsynced() {
    LaneReader lane = reader_.Unsynced(Lane::kData);
    return Read(lane);
  }

  void Overwrite(const std::string& from, const std::string& to) {
    const std::string path = reader_.path() + "/" +
                             Must(ListSegments(reader_.path(), Lane::kData))[0].Format(Lane::kData);
    const auto at = static_cast<std::streamoff>(Must(Mapping::Read(path)).bytes().find(from));
    std::fstream(path).seekp(at) << to;
  }

  TempDir root_;
  std::shared_ptr<JobDir> job_ = Must(JobDir::Join(JobPath(root_.path(), 1), kMiB));
  std::unique_ptr<StreamWriter> writer_ =
      Must(StreamWriter::Create(job_, kStream, "header", false));
  StreamReader reader_ = Must(StreamReader::Open(job_, kStream));
};

TEST_F(SpoolTest, TheReaderTellsALiveWriterFromAGoneOne) {
  EXPECT_EQ(reader_.header(), "header");
  EXPECT_FALSE(reader_.WriterEnded());
  writer_.reset();
  EXPECT_TRUE(reader_.WriterEnded());
}

TEST_F(SpoolTest, AWriterTakesTheSpareSegmentAndLosesNothing) {
  job_->page().cap_bytes = 1024 * kMiB;
  LaneReader lane = reader_.Unsynced(Lane::kData);
  const std::string spare = job_->path() + "/spare";
  int taken = 0;
  for (char letter = 'A'; letter <= 'z'; ++letter) {
    PrepareSpareSegment(*job_, lane.segment_bytes());
    const bool had_spare = access(spare.c_str(), F_OK) == 0;
    const std::string record(500 * kKiB, letter);
    ASSERT_TRUE(Append(record, Weight::kBulky));
    taken += had_spare && access(spare.c_str(), F_OK) != 0 ? 1 : 0;
    ASSERT_TRUE(Read(lane) == std::vector{record});
  }
  EXPECT_GE(taken, 3);
  writer_.reset();
  EXPECT_EQ(ReadUnsynced().size(), 'z' - 'A' + 1);
}

TEST_F(SpoolTest, AReaderThatKeepsUpNeverLetsTheSpoolFill) {
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  LaneReader lane = reader_.Unsynced(Lane::kData);
  for (int i = 0; i < 400; ++i) {
    const std::string record(random() % (i % 10 == 0 ? 500'000 : 5000),
                             static_cast<char>('a' + (i % 26)));
    ASSERT_TRUE(Append(record, Weight::kBulky)) << writer_->lane(Weight::kBulky).refusal();
    ASSERT_TRUE(Read(lane) == std::vector{record}) << i;
    reader_.Release(Lane::kData, lane.last());
  }
  reader_.Remove();
  EXPECT_EQ(job_->page().used_bytes, 0);
}

TEST_F(SpoolTest, ANewReaderStartsAfterWhatWasSynced) {
  for (const char* record : {"a", "b", "c"}) ASSERT_TRUE(Append(record));
  reader_.Release(Lane::kData, 2);
  EXPECT_THAT(ReadUnsynced(), ElementsAre("c"));
}

TEST_F(SpoolTest, WhileTheDaemonIsThereTheCapRefusesNoFindingAndNoRecordWithoutABacklog) {
  const std::string huge(2 * kMiB, 'x');
  EXPECT_TRUE(Append(huge, Weight::kBulky));
  EXPECT_FALSE(writer_->lane(Weight::kBulky).MakeRoomFor(huge.size(), Weight::kBulky));
  EXPECT_TRUE(Append(huge, Weight::kUrgent));
  reader_.Release(Lane::kData, 1);
  EXPECT_TRUE(Append(huge, Weight::kBulky));
  EXPECT_EQ(reader_.control().dropped, 0);
}

TEST_F(SpoolTest, ADeletedSegmentIsRestoredForAReaderThatHasItOrNot) {
  ASSERT_TRUE(Append("a"));
  LaneReader early = reader_.Unsynced(Lane::kData);
  EXPECT_THAT(Read(early), ElementsAre("a"));
  std::filesystem::remove(reader_.path() + "/" +
                          Must(ListSegments(reader_.path(), Lane::kData))[0].Format(Lane::kData));
  EXPECT_TRUE(writer_->Repair());
  ASSERT_TRUE(Append("b"));
  EXPECT_THAT(Read(early), ElementsAre("b"));
  EXPECT_THAT(ReadUnsynced(), ElementsAre("a", "b"));
}

TEST_F(SpoolTest, RefusesBulkFirstAndFindingsLast) {
  reader_.control().away_since_unix_seconds = 1;
  const std::string record(1000, 'x');
  for (const Weight weight : {Weight::kBulky, Weight::kSmall, Weight::kUrgent}) {
    int accepted = 0;
    while (Append(record, weight)) ++accepted;
    EXPECT_GT(accepted, 60);
  }
  EXPECT_THAT(writer_->lane(Weight::kUrgent).refusal(), FailsWith("cap of 1 MiB"));
  EXPECT_LE(job_->page().used_bytes, kMiB);
  EXPECT_EQ(reader_.control().dropped, 3);
}

TEST_F(SpoolTest, DropsBecomeGapsEvenAtTheEnd) {
  reader_.control().away_since_unix_seconds = 1;
  const std::string huge(kMiB, 'x');
  for (const std::string& record : {std::string("a"), huge, huge, std::string("b"), huge})
    Append(record, Weight::kBulky);
  writer_.reset();
  EXPECT_THAT(ReadUnsynced(), ElementsAre("a", "dropped 2-3", "b", "dropped 5-5"));
}

TEST_F(SpoolTest, OtherJobsShrinkTheAllowanceButCannotTakeItAll) {
  job_->page().other_jobs_bytes = kMiB / 4;
  EXPECT_EQ(job_->AllowanceBytes(), 3 * kMiB / 4);
  job_->page().other_jobs_bytes = 5 * kMiB;
  EXPECT_EQ(job_->AllowanceBytes(), kMiB / 16);
}

TEST_F(SpoolTest, ReadsOnPastDamageWhileTheWriterLives) {
  for (const char* record : {"one", "two", "three", "four"}) ASSERT_TRUE(Append(record));
  Overwrite("two", "tw0");
  Overwrite("four", "f0ur");
  LaneReader lane = reader_.Unsynced(Lane::kData);
  EXPECT_THAT(Read(lane), ElementsAre("one", "damaged 2-2", "three", "damaged 4-4"));
  ASSERT_TRUE(Append("five"));
  EXPECT_THAT(Read(lane), ElementsAre("five"));
}

TEST_F(SpoolTest, AFrameInsideAPayloadIsNoRecord) {
  std::string forged(FrameBytes(6), '\0');
  WriteRecordFrame(forged.data(), kStream + 1, 2, "forged");
  ASSERT_TRUE(Append("a prefix" + forged));
  Overwrite("a prefix", "damaged!");
  writer_.reset();
  EXPECT_THAT(ReadUnsynced(), ElementsAre("damaged 1-1"));
}

TEST_F(SpoolTest, DamageToTheSyncedPositionSkipsNothing) {
  ASSERT_TRUE(Append("a"));
  std::fill_n(reinterpret_cast<char*>(&reader_.control().synced), 6, '\x7F');
  EXPECT_THAT(ReadUnsynced(), ElementsAre("a"));
}

TEST_F(SpoolTest, LeavesALaterFormatAlone) {
  std::string preamble = EncodePreamble("header");
  preamble[12] = 2;
  const uint32_t crc = Crc32c(preamble.substr(12, 12 + 6));
  preamble.replace(8, 4, reinterpret_cast<const char*>(&crc), 4);
  std::ofstream(reader_.path() + "/header") << preamble;
  EXPECT_THAT(StreamReader::Open(job_, kStream).status(), FailsWith("has spool format 2"));
}

TEST_F(SpoolTest, EachNoticeIsTakenOnceByItsOwnAttempt) {
  const auto has_reader = [](uint64_t attempt_id) { return attempt_id == 2; };
  for (int i = 0; i < 40; ++i) EXPECT_TRUE(job_->PostNotice(1, "old", has_reader));
  job_->PostNotice(2, "first", has_reader);
  job_->PostNotice(2, "second", has_reader);
  EXPECT_THAT(job_->TakeNotices({2}), ElementsAre("first", "second"));
  EXPECT_THAT(job_->TakeNotices({2}), ElementsAre());
  for (int i = 0; i < 40; ++i) EXPECT_EQ(job_->PostNotice(2, "unread", has_reader), i < 31);
}

TEST_F(SpoolTest, ARootThatIsASymlinkIsRefused) {
  std::filesystem::create_directory_symlink(root_.path(), root_.path() + "/link");
  EXPECT_THAT(PrepareRoot(root_.path() + "/link"), FailsWith("not a directory"));
}

}  // namespace
}  // namespace summaryd::spool
