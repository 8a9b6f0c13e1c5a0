#include "summaryd/alerts/incident_json.h"

#include "summaryd/alerts/render.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

using v1::Incident;

Json ToObject(const Incident::Tensor& tensor) {
  Json object = {{"name", tensor.name()},
                 {"phase", "summary"},
                 {"step", tensor.step()},
                 {"rank", tensor.rank()},
                 {"nan", tensor.counts().nan()},
                 {"pos_inf", tensor.counts().pos_inf()},
                 {"neg_inf", tensor.counts().neg_inf()},
                 {"size", tensor.counts().size()}};
  if (!tensor.subrun().empty()) object["subrun"] = tensor.subrun();
  if (tensor.has_value()) object["value"] = tensor.value();
  return object;
}

Json ToObject(const v1::Exit& exit) {
  Json object = {{"reason", exit.kind() == v1::Exit::KIND_FAILED ? "failed" : "died"}};
  if (!exit.type().empty()) object["type"] = exit.type();
  if (!exit.message().empty()) object["message"] = exit.message();
  if (!exit.source().empty()) object["source"] = exit.source();
  return object;
}

}  // namespace

Json ToJson(const Incident& incident) {
  Json followed = Json::array();
  for (const Incident::Tensor& tensor : incident.followed()) followed.push_back(ToObject(tensor));
  Json recent = Json::array();
  for (const v1::Sample& sample : incident.first().recent()) {
    recent.push_back({{"step", sample.step()}, {"value", sample.value()}});
  }
  return {{"id", incident.id()},
          {"run", incident.run()},
          {"rule", RuleOf(incident)},
          {"reason", WordOf(incident.reason())},
          {"severity", WordOf(incident.severity())},
          {"state", WordOf(incident.state())},
          {"step", incident.step()},
          {"first", incident.has_first() ? ToObject(incident.first()) : Json()},
          {"last_values", std::move(recent)},
          {"followed", std::move(followed)},
          {"followed_count", incident.followed_count()},
          {"exit", incident.has_exit() ? ToObject(incident.exit()) : Json()},
          {"host", HostOf(incident)},
          {"opened_at", Timestamp(incident.opened_unix_seconds())},
          {"relapses", incident.relapses()},
          {"stop", !incident.stop_rule().empty()},
          {"silenced_by", OrNull(incident.silenced_by())},
          {"link", OrNull(incident.link())},
          {"message", Headline(incident)}};
}

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace summaryd
