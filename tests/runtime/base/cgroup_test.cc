#include "runtime/base/cgroup.h"

#include <filesystem>
#include <fstream>

#include "tests/support/temp_dir.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

class CgroupTest : public testing::Test {
 protected:
  void Put(const std::string& name, const std::string& text) {
    const std::filesystem::path path = root_ + "/" + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  std::optional<uint64_t> Kills() { return ReadOomKills(FindOomKillFile(root_)); }

  TempDir folder_;
  std::string root_ = folder_.path();
};

TEST_F(CgroupTest, InV2ASlurmTaskReadsTheCountOfItsStep) {
  Put("cgroup", "0::/job_7/step_0/user/task_1\n");
  Put("mountinfo", "1 2 0:3 / " + root_ + "/fs rw - cgroup2 cgroup2 rw\n");
  Put("fs/job_7/memory.events", "oom 9\noom_kill 9\n");
  Put("fs/job_7/step_0/memory.events", "oom 3\noom_kill 2\noom_group_kill 0\n");
  Put("fs/job_7/step_0/user/task_1/memory.events", "oom_kill 0\n");
  EXPECT_EQ(Kills(), 2);
}

TEST_F(CgroupTest, InV2ACgroupWithNoControllerReadsItsNearestAncestor) {
  Put("cgroup", "0::/a/b\n");
  Put("mountinfo", "1 2 0:3 / " + root_ + "/fs rw - cgroup2 cgroup2 rw\n");
  Put("fs/memory.events", "oom_kill 9\n");
  Put("fs/a/memory.events", "oom_kill 1\n");
  EXPECT_EQ(Kills(), 1);
}

TEST_F(CgroupTest, InV1AContainerHasItsOwnCgroupMounted) {
  Put("cgroup", "4:memory:/docker/x\n0::/\n");
  Put("mountinfo", "1 2 0:3 /docker/x " + root_ + "/fs rw - cgroup cgroup rw,memory\n");
  Put("fs/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 4\n");
  EXPECT_EQ(Kills(), 4);
}

TEST_F(CgroupTest, WithNoCgroupTheCountIsUnknown) { EXPECT_EQ(Kills(), std::nullopt); }

}  // namespace
}  // namespace summaryd
