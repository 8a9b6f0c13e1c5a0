#include "summaryd/alerts/incident_json.h"

#include <array>

#include "summaryd/alerts/incident.h"
#include "summaryd/alerts/render.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

using v1::Incident;

Json ToObject(const Incident::Tensor& tensor) {
  Json object = {{"name", tensor.name()},
                 {"phase", PhaseOf(tensor)},
                 {"step", tensor.step()},
                 {"rank", tensor.rank()},
                 {"host", tensor.host()},
                 {"nan", tensor.counts().nan()},
                 {"pos_inf", tensor.counts().pos_inf()},
                 {"neg_inf", tensor.counts().neg_inf()},
                 {"size", tensor.counts().size() == 0 ? Json() : Json(tensor.counts().size())}};
  if (!tensor.subrun().empty()) object["subrun"] = tensor.subrun();
  if (tensor.has_value()) object["value"] = tensor.value();
  if (!tensor.has_watched()) return object;
  const v1::Watched& watched = tensor.watched();
  object["dtype"] = watched.dtype();
  object["shape"] = std::vector(watched.shape().begin(), watched.shape().end());
  object["made"] = watched.made();
  if (!watched.op().empty()) object["op"] = watched.op();
  if (!watched.source().empty()) object["source"] = watched.source();
  if (watched.has_batch()) object["batch"] = watched.batch();
  if (!watched.facts().empty()) object["facts"] = watched.facts();
  if (watched.uncounted()) object["uncounted"] = true;
  if (watched.has_sample()) object["sample"] = watched.sample();
  if (watched.is_data()) object["is_data"] = true;
  if (watched.evaluating()) object["evaluating"] = true;
  for (const v1::Watched::Frame& frame : watched.stack())
    object["stack"].push_back(Describe(frame));
  return object;
}

Json AnswerWord(const Incident& incident) {
  if (!HasAnswer(incident)) return {};
  constexpr std::array kWords = {"made_here", "came_in_here", "not_seen"};
  return kWords.at(static_cast<size_t>(AnswerOf(incident.first().watched())));
}

Json ReplayOf(const Incident& incident) {
  switch (incident.first().watched().replay()) {
    case v1::Watched::REPLAY_REPRODUCED: return "reproduced";
    case v1::Watched::REPLAY_NOT_REPRODUCED: return "not_reproduced";
    case v1::Watched::REPLAY_UNAVAILABLE: return "unavailable";
    default: return {};
  }
}

Json ToObject(const v1::Exit& exit) {
  Json object = {{"reason", exit.kind() == v1::Exit::KIND_FAILED ? "failed" : "died"}};
  if (exit.notice_signal() != 0)
    object = {{"reason", "preempted"}, {"signal", SignalName(exit.notice_signal())}};
  if (exit.out_of_memory()) object["out_of_memory"] = true;
  if (!exit.type().empty()) object["type"] = exit.type();
  if (!exit.message().empty()) object["message"] = exit.message();
  if (!exit.source().empty()) object["source"] = exit.source();
  return object;
}

}  // namespace

Json ToJson(const google::protobuf::RepeatedPtrField<v1::Sample>& samples) {
  Json array = Json::array();
  for (const v1::Sample& sample : samples)
    array.push_back({{"step", sample.step()}, {"value", sample.value()}});
  return array;
}

Json ToJson(const Incident& incident) {
  Json followed = Json::array();
  for (const Incident::Tensor& tensor : incident.followed()) followed.push_back(ToObject(tensor));
  Json lead_up = Json::array();
  for (const v1::Watched::Growth& growth : WatchedOf(incident).lead_up()) {
    lead_up.push_back({{"name", growth.name()},
                       {"what", DescribeSubject(growth.name(), growth.subject())},
                       {"last_values", ToJson(growth.recent())}});
  }
  Json json = {{"id", incident.id()},
               {"run", incident.run()},
               {"rule", RuleOf(incident)},
               {"reason", WordOf(incident.reason())},
               {"severity", WordOf(incident.severity())},
               {"state", WordOf(incident.state())},
               {"step", incident.step()},
               {"first", incident.has_first() ? ToObject(incident.first()) : Json()},
               {"answer", AnswerWord(incident)},
               {"last_values", ToJson(incident.first().recent())},
               {"lead_up", std::move(lead_up)},
               {"evidence", OrNull(WatchedOf(incident).evidence())},
               {"replay", ReplayOf(incident)},
               {"skipped", incident.skipped()},
               {"followed", std::move(followed)},
               {"followed_count", incident.followed_count()},
               {"tensors", std::vector(incident.names().begin(), incident.names().end())},
               {"exit", incident.has_exit() ? ToObject(incident.exit()) : Json()},
               {"host", HostOf(incident)},
               {"job", OrNull(incident.scheduler_job())},
               {"ranks", std::vector(incident.ranks().begin(), incident.ranks().end())},
               {"opened_at", Timestamp(incident.opened_unix_seconds())},
               {"relapses", incident.relapses()},
               {"stop", !incident.stop_rule().empty()},
               {"silenced_by", OrNull(incident.silenced_by())},
               {"link", OrNull(incident.link())},
               {"message", MessageText(incident)}};
  if (!incident.resumed_on().empty()) json["resumed_on"] = incident.resumed_on();
  if (incident.reason() != Incident::REASON_FINISHED) return json;
  json["duration_seconds"] = incident.duration_seconds();
  json["still_firing"] =
      std::vector(incident.still_firing().begin(), incident.still_firing().end());
  for (const Incident::Tensor& scalar : incident.last_scalars()) {
    json["last_values"].push_back(
        {{"name", scalar.name()}, {"step", scalar.step()}, {"value", scalar.value()}});
  }
  return json;
}

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace summaryd
