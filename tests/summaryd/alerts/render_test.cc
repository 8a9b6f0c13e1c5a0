#include "summaryd/alerts/render.h"

#include "summaryd/alerts/incident.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "runtime/numerics/stats.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/alerts/story.h"
#include "summaryd/notify/payloads.h"

namespace summaryd {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

v1::Incident IncidentWith(const std::string& fields) {
  v1::Incident incident;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(
      "id: '6b1f0a5e30dd' run: 'a' severity: SEVERITY_CRITICAL step: 5 " + fields, &incident));
  return incident;
}

TEST(RenderTest, AValueLeadsWithItsKindAndPlaceAndLeavesOutZeros) {
  const v1::Incident incident = IncidentWith(R"(
      first { name: 'fc' step: 5 counts { nan: 4 neg_inf: 1 size: 64 }
              watched { subject: SUBJECT_OUTPUT op: 'log' source: '/home/me/net/model.py:41'
                        dtype: 'float32' shape: [8, 8] facts: 'why' } }
      scheduler_job: '4711' explain_flags: '--logdir runs')");
  EXPECT_EQ(AlertLine(incident),
            "ALERT (critical): NaN and -Inf in run \"a\" at step 5, from log at model.py:41: the "
            "output of \"fc\" has 4 NaN and 1 -Inf of 64 (float32 [8, 8]); why (job 4711). More: "
            "summaryd explain 6b1f0a5e30dd --logdir runs");
  EXPECT_EQ(ToJson(incident)["first"]["source"], "/home/me/net/model.py:41");
  EXPECT_EQ(ToJson(incident)["job"], "4711");
  EXPECT_THAT(Story(incident, {}),
              AllOf(HasSubstr("at /home/me/net/model.py:41"), HasSubstr("job 4711")));
}

TEST(RenderTest, TheLineForAValueThatNoDaemonHasSeenReadsTheSame) {
  for (const uint64_t size : {1, 8}) {
    v1::Incident incident = IncidentWith("first { name: 'x' step: 5 counts { pos_inf: 1 } }");
    incident.mutable_first()->mutable_counts()->set_size(size);
    EXPECT_EQ(Title(incident),
              "ALERT (critical): " + DescribeBadValue("x", {.pos_inf = 1, .size = size}, 5, "a"));
  }
}

TEST(RenderTest, NoRankIsBlamedForWhatSeveralHadAtOneStep) {
  v1::Incident incident = IncidentWith("reason: REASON_NONFINITE");
  const auto add = [&](const char* name, uint32_t rank) {
    v1::Incident::Tensor tensor;
    tensor.set_name(name);
    tensor.set_rank(rank);
    tensor.set_stream_id(rank + 1);
    AddTensor(incident, tensor);
    AddRank(incident, rank);
  };
  add("grad_norm", 0);
  add("grad_norm", 1);
  EXPECT_THAT(Headline(incident), testing::EndsWith("; it showed on several ranks at once"));
  add("loss", 1);
  EXPECT_THAT(Headline(incident), testing::HasSubstr("; it began on rank 1"));
}

TEST(RenderTest, AnEndingSaysWhy) {
  const v1::Incident preempted =
      IncidentWith("reason: REASON_PREEMPTED exit { notice_signal: 15 }");
  EXPECT_EQ(Headline(preempted), "the job was preempted or cancelled after step 5, by SIGTERM");
  EXPECT_EQ(ToJson(preempted)["exit"], Json({{"reason", "preempted"}, {"signal", "SIGTERM"}}));
  EXPECT_EQ(ToJson(preempted)["job"], nullptr);
  for (const std::string kind : {"KIND_DIED", "KIND_FAILED"}) {
    const v1::Incident killed = IncidentWith("exit { out_of_memory: true kind: " + kind + " }");
    EXPECT_THAT(Headline(killed), EndsWith("after step 5, out of memory"));
    EXPECT_EQ(ToJson(killed)["exit"]["out_of_memory"], true);
    EXPECT_THAT(Story(killed, {}), HasSubstr("Ask the scheduler for more"));
  }
  EXPECT_EQ(Headline(IncidentWith("reason: REASON_FINISHED still_firing: 'x is NaN'")),
            "the job finished at step 5, with an incident still firing: x is NaN");
  EXPECT_EQ(
      Title(IncidentWith("reason: REASON_LOST state: STATE_RESOLVED host: 'n1' resumed_on: 'n2'")),
      R"(Resolved in run "a": host "n1" fell silent after step 5; the job has resumed on host "n2")");
}

TEST(RenderTest, AQuietJobNamesOnlyARankThatIsBehind) {
  v1::Incident quiet =
      IncidentWith("reason: REASON_QUIET quiet_seconds: 60 quiet_tags: '*loss' rank: 2 host: 'n1'");
  EXPECT_EQ(Headline(quiet),
            R"(the job logged nothing under "*loss" for 1m after step 5; rank 2 is behind)");
  quiet.set_names_no_rank(true);
  EXPECT_THAT(AlertMarkdown(quiet) + Story(quiet, {}),
              AllOf(Not(HasSubstr("ank")), Not(HasSubstr("ost")), Not(HasSubstr("n1"))));
  EXPECT_EQ(ToJson(quiet)["host"], "");
}

TEST(RenderTest, AJobsOwnWordsStayText) {
  const v1::Incident custom =
      IncidentWith(R"(reason: REASON_CUSTOM custom_text: 'a`<b>\n\033[2J')");
  EXPECT_EQ(ToJson(custom)["message"], "a`<b>\n\033[2J");
  EXPECT_EQ(Title(custom), R"(ALERT (critical) in run "a" at step 5: a`<b> \x1b[2J)");
  EXPECT_THAT(Title(custom, Quoting::kMarkdown), EndsWith(R"(: `a'<b> \x1b[2J`)"));
  EXPECT_THAT(Story(custom, {}), Not(HasSubstr("\033")));
}

TEST(RenderTest, TheCommandEndsEveryTextHoweverLong) {
  v1::Incident incident = IncidentWith("reason: REASON_CUSTOM scheduler_job: '4711'");
  incident.set_custom_text(std::string(4000, '&'));
  incident.set_run(std::string(1000, '<'));
  incident.set_explain_flags("--logdir /" + std::string(500, 'd'));
  const std::string command = "summaryd explain 6b1f0a5e30dd " + incident.explain_flags();
  EXPECT_THAT(AlertLine(incident), EndsWith(command));
  EXPECT_LE(AlertLine(incident).size(), 990);
  for (const size_t count : {1, 30}) {
    std::vector<Message> messages(count);
    for (Message& message : messages) message.incident = incident;
    const std::string slack = Json::parse(SlackPayload({}, messages))["text"];
    const std::string discord = Json::parse(DiscordPayload({}, messages))["content"];
    EXPECT_THAT(slack, EndsWith("\nMore: " + command));
    EXPECT_THAT(discord, EndsWith("\nMore: `" + command + "`"));
    EXPECT_LE(slack.size(), 3000);
    EXPECT_LE(discord.size(), 2000);
  }
  // A path that was cut would name another folder.
  incident.set_explain_flags("--logdir /" + std::string(2000, 'd'));
  EXPECT_THAT(AlertLine(incident), EndsWith("summaryd explain 6b1f0a5e30dd"));
}

}  // namespace
}  // namespace summaryd
