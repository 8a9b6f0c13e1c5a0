#include "summaryd/store/run_names.h"

#include "tests/support/fake_disk.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

std::string FolderFor(RunNames& names, const std::string& user) {
  v1::StreamHeader header;
  header.set_user(user);
  header.set_log_dir("/shared/runs/exp");
  return names.Resolve(Must(RunName::Parse("exp")), header).relative;
}

TEST(RunNamesTest, AnotherUserGetsTheSameSuffixAfterAPowerCut) {
  FakeDisk disk;
  RunNames names(disk, "/logs");
  EXPECT_EQ(FolderFor(names, "first"), "exp");
  const std::string suffixed = FolderFor(names, "second");
  EXPECT_THAT(suffixed, testing::MatchesRegex("exp_[0-9a-f]{8}"));

  disk.Reboot();
  RunNames restarted(disk, "/logs");
  EXPECT_EQ(FolderFor(restarted, "second"), suffixed);
  EXPECT_EQ(FolderFor(restarted, "first"), "exp");
}

TEST(RunNamesTest, AClaimHoldsWhileTheDiskIsFull) {
  FakeDisk disk;
  RunNames names(disk, "/logs");
  disk.SetFreeBytes(0);
  EXPECT_EQ(FolderFor(names, "first"), "exp");
  disk.SetFreeBytes(std::nullopt);
  EXPECT_NE(FolderFor(names, "second"), "exp");
}

}  // namespace
}  // namespace summaryd
