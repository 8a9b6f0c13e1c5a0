#include "summaryd/notify/policies.h"

namespace summaryd {

void Policies::Set(const std::string& key, Config config) {
  std::map<std::string, std::shared_ptr<ReceiverQueue>> retired;
  {
    const MutexLock lock(mutex_);
    std::shared_ptr<const Policy>& slot = policies_[key];
    if (slot && slot->config == config) return;
    if (slot) retired = slot->queues;
    auto policy = std::make_shared<Policy>();
    policy->config = std::move(config);
    for (const Receiver& receiver : policy->config.receivers) {
      if (auto kept = retired.extract(receiver.name)) {
        kept.mapped()->Configure(receiver);
        policy->queues.insert(std::move(kept));
      } else {
        policy->queues[receiver.name] = std::make_shared<ReceiverQueue>(receiver, options_);
      }
    }
    slot = std::move(policy);
  }
  for (const auto& [name, queue] : retired) queue->Stop();
}

std::shared_ptr<const Policy> Policies::Get(const std::string& key) const {
  const MutexLock lock(mutex_);
  const auto found = policies_.find(key);
  return found == policies_.end() ? defaults_ : found->second;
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

std::vector<std::shared_ptr<ReceiverQueue>> Policies::Queues() const {
  std::vector<std::shared_ptr<ReceiverQueue>> queues;
  const MutexLock lock(mutex_);
  for (const auto& [key, policy] : policies_) {
    for (const Receiver& receiver : policy->config.receivers) {
      queues.push_back(policy->queues.at(receiver.name));
    }
  }
  return queues;
}

std::vector<v1::ReceiverStatus> Policies::Status() const {
  std::vector<v1::ReceiverStatus> statuses;
  for (const std::shared_ptr<ReceiverQueue>& queue : Queues()) statuses.push_back(queue->Status());
  return statuses;
}

void Policies::Hurry() {
  for (const std::shared_ptr<ReceiverQueue>& queue : Queues()) queue->Hurry();
}

void Policies::Stop() {
  for (const std::shared_ptr<ReceiverQueue>& queue : Queues()) queue->Stop();
}

}  // namespace summaryd
