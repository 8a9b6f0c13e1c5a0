#include "summaryd/view/grid.h"

#include <gtest/gtest.h>

#include <cmath>

namespace summaryd {
namespace {

// Columns are first merged at step 2,000. A finding can reach the file long before its data.
TEST(GridTest, KeepsTheStepsAroundANanWhereverMergingFalls) {
  for (const bool told_early : {false, true}) {
    for (int64_t bad = 1840; bad < 2060; ++bad) {
      Grid grid;
      const size_t row = grid.Row("loss");
      if (told_early) grid.Put(row, bad, NAN);
      for (int64_t step = 0; step < 4000; ++step) grid.Put(row, step, step == bad ? NAN : 1);
      Json single = Json::array();
      for (int64_t step = bad - 40; step < bad + 8; ++step) single.push_back({step, step});
      ASSERT_EQ(grid.View(100, bad)["steps"], single) << bad << (told_early ? ", told early" : "");
    }
  }
}

}  // namespace
}  // namespace summaryd
