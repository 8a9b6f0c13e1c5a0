#include "summaryd/notify/policies.h"

namespace summaryd {

void Policies::Set(const std::string& key, Config config) {
  std::map<std::string, std::shared_ptr<Courier>> retired;
  {
    const MutexLock lock(mutex_);
    std::shared_ptr<const Policy>& slot = policies_[key];
    if (slot && slot->config == config) return;
    if (slot) retired = slot->couriers;
    auto policy = std::make_shared<Policy>();
    policy->config = std::move(config);
    for (const Receiver& receiver : policy->config.receivers) {
      if (auto kept = retired.extract(receiver.name)) {
        kept.mapped()->Configure(receiver);
        policy->couriers.insert(std::move(kept));
      } else {
        policy->couriers[receiver.name] = std::make_shared<Courier>(receiver, options_);
      }
    }
    slot = std::move(policy);
  }
  for (const auto& [name, courier] : retired) courier->Stop();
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

std::vector<std::shared_ptr<Courier>> Policies::Couriers() const {
  std::vector<std::shared_ptr<Courier>> couriers;
  const MutexLock lock(mutex_);
  for (const auto& [key, policy] : policies_) {
    for (const Receiver& receiver : policy->config.receivers) {
      couriers.push_back(policy->couriers.at(receiver.name));
    }
  }
  return couriers;
}

std::vector<v1::ReceiverStatus> Policies::Status() const {
  std::vector<v1::ReceiverStatus> statuses;
  for (const std::shared_ptr<Courier>& courier : Couriers()) statuses.push_back(courier->Status());
  return statuses;
}

void Policies::Hurry() {
  for (const std::shared_ptr<Courier>& courier : Couriers()) courier->Hurry();
}

void Policies::Stop() {
  for (const std::shared_ptr<Courier>& courier : Couriers()) courier->Stop();
}

}  // namespace summaryd
