#include "summaryd/shipper/courier.h"

#include <algorithm>

#include "summaryd/notify/relay.h"

namespace summaryd {
namespace {

bool IsOver(const std::shared_future<v1::ErrandResult>& result) {
  return result.wait_for(Duration()) == std::future_status::ready;
}

}  // namespace

void Courier::StartCall(Config config) {
  config_ = std::move(config);
  for (Try& attempt : tries_) attempt.errand_id = 0;
}

void Courier::Run(const v1::Errand& errand) {
  constexpr size_t kMaxKept = 100;
  if (tries_.size() > kMaxKept && tries_.front().errand_id == 0 && IsOver(tries_.front().result))
    tries_.pop_front();
  std::vector<uint64_t> ids;
  for (const v1::Errand::Message& message : errand.messages()) ids.push_back(message.id());
  // If a call broke during a try, the daemon asks for the same messages again. They go only once.
  if (const auto same = std::ranges::find(tries_, ids, &Try::message_ids); same != tries_.end()) {
    same->errand_id = errand.id();
    return;
  }
  std::promise<v1::ErrandResult> promise;
  Try& attempt = tries_.emplace_back();
  attempt.errand_id = errand.id();
  attempt.message_ids = std::move(ids);
  attempt.result = promise.get_future();
  attempt.thread =
      std::jthread([this, errand, config = config_, promise = std::move(promise)]() mutable {
        promise.set_value(RunErrand(errand, config, cancel_));
        wake_();
      });
}

std::vector<v1::ErrandResult> Courier::TakeResults() {
  std::vector<v1::ErrandResult> results;
  std::erase_if(tries_, [&](Try& attempt) {
    if (!IsOver(attempt.result)) return false;
    const v1::ErrandResult& result = attempt.result.get();
    if (attempt.thread.joinable()) attempt.thread.join();
    if (attempt.errand_id != 0)
      results.emplace_back(result).set_id(std::exchange(attempt.errand_id, 0));
    return result.code() != 0;  // A try that worked is kept, in case its result does not arrive.
  });
  return results;
}

}  // namespace summaryd
