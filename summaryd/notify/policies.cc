#include "summaryd/notify/policies.h"

#include <algorithm>
#include <iterator>

namespace summaryd {

namespace {

// A receiver whose name stays takes its queue from `queues`.
std::shared_ptr<const Policy> MakePolicy(Config config, const ReceiverQueue::Options& options,
                                         decltype(Policy::queues)& queues) {
  auto policy = std::make_shared<Policy>();
  policy->config = std::move(config);
  for (const Receiver& receiver : policy->config.receivers) {
    if (auto kept = queues.extract(receiver.name)) {
      kept.mapped()->Configure(receiver);
      policy->queues.insert(std::move(kept));
    } else {
      policy->queues[receiver.name] = std::make_shared<ReceiverQueue>(receiver, options);
    }
  }
  return policy;
}

}  // namespace

void Policies::Set(const std::string& key, Config config) {
  decltype(Policy::queues) retired;
  {
    const MutexLock lock(mutex_);
    std::shared_ptr<const Policy>& slot = policies_[key];
    if (slot && slot->config == config) return;
    if (slot) retired = slot->queues;
    slot = MakePolicy(std::move(config), options_, retired);
  }
  for (const auto& [name, queue] : retired) queue->Stop();
}

std::shared_ptr<const Policy> Policies::Get(const std::string& key) const {
  const MutexLock lock(mutex_);
  const auto found = policies_.find(key);
  return found == policies_.end() ? defaults_ : found->second;
}

std::shared_ptr<const Policy> Policies::Relayed(const std::shared_ptr<const Policy>& old,
                                                Config config, SendFunction send) {
  ReceiverQueue::Options options = options_;
  options.send = std::move(send);
  decltype(Policy::queues) retired;
  if (old) retired = old->queues;
  std::shared_ptr<const Policy> policy = MakePolicy(std::move(config), options, retired);
  for (const auto& [name, queue] : retired) queue->Stop();
  std::vector<std::shared_ptr<const Policy>> dropped;  // Destroyed without the lock.
  const MutexLock lock(mutex_);
  const auto unused =
      std::ranges::partition(relayed_, [](const auto& kept) { return kept.use_count() > 1; });
  std::ranges::move(unused, std::back_inserter(dropped));
  relayed_.erase(unused.begin(), unused.end());
  relayed_.push_back(policy);
  return policy;
}

void Policies::SetTensorBoardUrl(const std::string& url) {
  const MutexLock lock(mutex_);
  tensorboard_url_ = url;
}

std::string Policies::TensorBoardUrl(const Config& config) const {
  const MutexLock lock(mutex_);
  return config.tensorboard_url.empty() ? tensorboard_url_ : config.tensorboard_url;
}

void Policies::SetAddress(const std::string& address) {
  const MutexLock lock(mutex_);
  address_ = address;
}

std::string Policies::Address() const {
  const MutexLock lock(mutex_);
  return address_;
}

std::vector<std::shared_ptr<ReceiverQueue>> Policies::Queues(bool with_relayed) const {
  std::vector<std::shared_ptr<ReceiverQueue>> queues;
  const MutexLock lock(mutex_);
  for (const auto& [key, policy] : policies_) {
    for (const Receiver& receiver : policy->config.receivers) {
      queues.push_back(policy->queues.at(receiver.name));
    }
  }
  if (!with_relayed) return queues;
  for (const std::shared_ptr<const Policy>& policy : relayed_) {
    for (const auto& [name, queue] : policy->queues) queues.push_back(queue);
  }
  return queues;
}

std::vector<v1::ReceiverStatus> Policies::Status() const {
  std::vector<v1::ReceiverStatus> statuses;
  for (const std::shared_ptr<ReceiverQueue>& queue : Queues(/*with_relayed=*/false))
    statuses.push_back(queue->Status());
  return statuses;
}

void Policies::Hurry() {
  for (const std::shared_ptr<ReceiverQueue>& queue : Queues(/*with_relayed=*/true)) queue->Hurry();
}

void Policies::Stop() {
  for (const std::shared_ptr<ReceiverQueue>& queue : Queues(/*with_relayed=*/true)) queue->Stop();
}

}  // namespace summaryd
