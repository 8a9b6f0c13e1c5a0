// Helpers for every C++ test.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <thread>

#include "runtime/base/clock.h"
#include "runtime/base/status.h"

#define ASSERT_OK(expression) ASSERT_EQ((expression), absl::OkStatus())

namespace summaryd {

// The value, or an exception that fails the test.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline auto FailsWith(const std::string& part) {
  return testing::ResultOf(MessageOf, testing::HasSubstr(part));
}

// Polls until `condition` holds. False if it never does.
template <typename Condition>
bool Eventually(const Condition& condition) {
  const Instant deadline = Now() + std::chrono::seconds(60);
  while (!condition()) {
    if (Now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace summaryd
