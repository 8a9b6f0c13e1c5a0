#include "summaryd/config/config_file.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "summaryd/config/words.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""min;
using std::chrono_literals::operator""ms;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr const char* kFile = R"(group_wait = "1m30s"
[[receiver]]
name = "team"
type = "webhook"
url = "http://127.0.0.1:9000/hook"
[[rule]]
name = "first"
runs = ["llm/*"]
kinds = ["-inf"]
severity = "warning"
notify = ["team"]
stop = true
[[rule]]
name = "second"
on = "spike"
)";

Config Parsed(const std::string& text) {
  const LoadedConfig loaded = ParseConfig(text, "/etc/a.toml");
  EXPECT_THAT(loaded.errors, ElementsAre());
  return loaded.config;
}

TEST(ConfigFileTest, ReadsEachValue) {
  const Config config = Parsed(kFile);
  EXPECT_EQ(config.group_wait, 90'000ms);
  ASSERT_EQ(config.rules.size(), 2);
  EXPECT_EQ(config.rules[0].kinds, 4);
  EXPECT_TRUE(config.rules[0].stop);
  EXPECT_EQ(config.rules[1].on, v1::Incident::REASON_SPIKE);
}

TEST(ConfigFileTest, AFileAsPeopleSaveItMeansTheSame) {
  std::string utf16 = "\xFF\xFE";
  for (const char c : std::string(kFile)) utf16 += {c, '\0'};
  for (const std::string& variant :
       {"\xEF\xBB\xBF" + std::string(kFile), utf16, absl::StrReplaceAll(kFile, {{"\n", "\r\n"}}),
        absl::StrReplaceAll(kFile, {{"\n", "\r"}}),
        absl::StrReplaceAll(kFile, {{"[\"", "\""}, {"\"]", "\""}}),
        absl::StrReplaceAll(kFile, {{"[[receiver]]", "[Receiver]"},
                                    {"[[rule]]\nname = \"f", "[[RULE]]\nName = \"f"}}),
        absl::StrReplaceAll(kFile, {{"true", "True  # yes"},
                                    {"webhook", "WebHook"},
                                    {"-inf", "-Inf"},
                                    {"warning", "WARNING"},
                                    {"1m30s", "1 Min 30 SECONDS"}})}) {
    EXPECT_EQ(Parsed(variant), Parsed(kFile)) << variant;
  }
}

struct Mistake {
  const char* right;
  const char* wrong;
  int line;
  const char* says;
};

TEST(ConfigFileTest, NamesTheLineAndTheRemedy) {
  for (const Mistake& mistake : std::initializer_list<Mistake>{
           {.right = "group_wait",
            .wrong = "groupwait",
            .line = 1,
            .says = R"(did you mean "group_wait"?)"},
           {.right = "\"1m30s\"", .wrong = "\"90\"", .line = 1, .says = "is not a duration"},
           {.right = "\"1m30s\"", .wrong = "\"-5s\"", .line = 1, .says = "is not a duration"},
           {.right = "\"1m30s\"", .wrong = "90", .line = 1, .says = R"(did you mean "90s"?)"},
           {.right = "\"1m30s\"", .wrong = "90s", .line = 1, .says = "go in double quotes"},
           {.right = "\"1m30s\"", .wrong = "“90s”", .line = 1, .says = "curly quotes"},
           {.right = "wait =", .wrong = "wait\u00A0=", .line = 1, .says = "no-break space"},
           {.right = "\"webhook\"",
            .wrong = "\"slakc\"",
            .line = 4,
            .says = R"(did you mean "slack"?)"},
           {.right = "type = \"webhook\"\n", .wrong = "", .line = 2, .says = "needs a type"},
           {.right = "http:", .wrong = "ftp:", .line = 5, .says = "not an http"},
           {.right = "runs =", .wrong = "run =", .line = 8, .says = R"(did you mean "runs"?)"},
           {.right = "[\"llm/*\"]", .wrong = "[]", .line = 8, .says = "would match nothing"},
           {.right = "-inf", .wrong = "zero", .line = 9, .says = "the choices are nan, +inf, -inf"},
           {.right = "\"warning\"",
            .wrong = "\"warn\"",
            .line = 10,
            .says = R"(did you mean "warning"?)"},
           {.right = "\"warning\"", .wrong = "\"ignore\"", .line = 12, .says = "opens no incident"},
           {.right = "[\"team\"]",
            .wrong = "[\"tema\"]",
            .line = 11,
            .says = R"(did you mean "team"?)"},
           {.right = "stop = true",
            .wrong = "stop = true\nSTOP = false",
            .line = 13,
            .says = "given twice"},
           {.right = "stop = true",
            .wrong = "max = 5",
            .line = 12,
            .says = R"(max needs on = "bound")"},
           {.right = "stop = true", .wrong = "in_a_row = 2.5", .line = 12, .says = "from 1 to 100"},
           {.right = "\"second\"", .wrong = "\"first\"", .line = 14, .says = "line 7 already has"},
           {.right = "\"spike\"",
            .wrong = "\"bound\"",
            .line = 15,
            .says = "needs min, max or both"},
           {.right = "[[rule]]\nname = \"s",
            .wrong = "[[rules]]\nname = \"s",
            .line = 13,
            .says = R"(did you mean "rule"?)"}}) {
    const LoadedConfig loaded =
        ParseConfig(absl::StrReplaceAll(kFile, {{mistake.right, mistake.wrong}}), "a.toml");
    EXPECT_THAT(loaded.errors,
                ElementsAre(AllOf(StartsWith(absl::StrFormat("a.toml:%d: ", mistake.line)),
                                  HasSubstr(mistake.says))))
        << mistake.wrong;
    EXPECT_EQ(loaded.config, Config());
  }
}

TEST(ConfigFileTest, NoErrorQuotesASecret) {
  for (const char* line :
       {"url = \"hunter2\"", "url = hunter2", "url = \"hunter2", "url = 1hunter2",
        "url_env = \"http://hunter2\"", "url = [\"hunter2\"]", "url = truhunter2"}) {
    const auto errors =
        ParseConfig(std::string("[[receiver]]\ntype = \"slack\"\n") + line, "f").errors;
    EXPECT_THAT(errors, ElementsAre(AllOf(StartsWith("f:3:"), Not(HasSubstr("hunter"))))) << line;
  }
}

TEST(ConfigFileTest, AVariableThatIsNotSetCostsOnlyItsReceiver) {
  const LoadedConfig loaded =
      ParseConfig(absl::StrReplaceAll(
                      kFile, {{"url = \"http://127.0.0.1:9000/hook", "url_env = \"NO_SUCH_URL"}}),
                  "f");
  EXPECT_THAT(loaded.unset, ElementsAre("f:5: the environment variable NO_SUCH_URL is not set"));
  EXPECT_EQ(loaded.config.rules.size(), 2);
}

TEST(ConfigFileTest, ASecretInPlaceOfAVariablesNameIsNotRepeated) {
  const LoadedConfig loaded =
      ParseConfig(R"(receiver = {type = "pagerduty", routing_key_env = "hunter2"})", "f");
  EXPECT_THAT(loaded.unset, ElementsAre(Not(HasSubstr("hunter"))));
}

TEST(ConfigFileTest, WarnsOfARuleThatCanNeverMatch) {
  EXPECT_THAT(
      ParseConfig(R"(rule = [{runs = "a/*"}, {runs = "a/b", tensors = "x"}, {tensors = "x"}])", "f")
          .warnings,
      ElementsAre(HasSubstr(R"(rule "rule-2" never matches)")));
}

TEST(ConfigFileTest, WarnsOfAGlobThatLooksLikeSomethingElse) {
  const auto warnings = [](const std::string& glob) {
    return ParseConfig("[[rule]]\non = ['nonfinite', 'spike']\ntensors = '" + glob + "'", "f")
        .warnings;
  };
  for (const char* glob : {"loss.*", ".*loss", ".*", "train/.*", "^loss$", "loss$", "fc[0-9]",
                           "[Ll]oss", R"(layer\d+)", R"(a\.b)", "val/.+"}) {
    EXPECT_THAT(warnings(glob), ElementsAre(AllOf(StartsWith("f:3: "), HasSubstr("regular"))))
        << glob;
  }
  for (const char* glob : {"a|b", "(a|b)/loss", "{a,b}", "fc{1..3}", "a, b", "a,b", "[a, b]"})
    EXPECT_THAT(warnings(glob), ElementsAre(HasSubstr("like a list"))) << glob;
  for (const char* glob :
       {"layers.*.weight", "model.layers.*", "*.bias", "*.attn.*", "encoder.?*", "*loss", "w[0]",
        "h[-1]", "x[*]", "lr=0.1,bs=32/*", "|grad|", "AP@[0.5:0.95]", "acc (top 1, val)", "a+b"}) {
    EXPECT_THAT(warnings(glob), ElementsAre()) << glob;
  }
  EXPECT_THAT(ParseConfig("rule = {runs = 'a|b'}", "f").warnings,
              ElementsAre(HasSubstr("in runs")));
}

TEST(ConfigFileTest, TakesTensorsForQuietButNotForAnEnding) {
  EXPECT_THAT(Parsed("rule = {on = 'quiet', tensors = 'loss'}").rules[0].tensors,
              ElementsAre("loss"));
  EXPECT_THAT(ParseConfig("rule = [{on = 'quiet', tensors = '*'}, {on = 'quiet'}]", "f").warnings,
              ElementsAre());
  EXPECT_EQ(Parsed("rule = {on = ['preempted', 'custom']}").rules.size(), 2);
  EXPECT_THAT(ParseConfig("rule = {on = 'preempted', tensors = 'loss'}", "f").errors,
              ElementsAre(HasSubstr("tensors needs on")));
}

TEST(ConfigFileTest, TheDefaultWebhookGetsItsServicesFormat) {
  for (const auto& [url, type] : std::vector<std::pair<std::string, std::string>>{
           {"https://hooks.slack.com/services/T/B/x", "slack"},
           {"HTTPS://Hooks.Slack.com:443/services/T/B/x", "slack"},
           {"https://hooks.slack-gov.com/services/T/B/x", "slack"},
           {"https://discord.com/api/webhooks/1/x", "discord"},
           {"https://discordapp.com/api/webhooks/1/x?thread_id=2", "discord"},
           {"https://canary.discord.com/api/v10/webhooks/1/x/", "discord"},
           {"https://discord.com/api/webhooks/1/x/slack", "slack"},
           {"https://discord.com/api/webhooks/1/x/github", "webhook"},
           {"https://hooks.slack.com/triggers/T/1/x", "webhook"},
           {"https://hooks.slack.com/workflows/T/A/1/x", "webhook"},
           {"https://hooks.slack.com.example/services/x", "webhook"},
           {"https://notdiscord.com/api/webhooks/1/x", "webhook"},
           {"http://127.0.0.1/hooks.slack.com/services/x", "webhook"}}) {
    Config config;
    AddDefaultWebhook(url, config);
    EXPECT_EQ(WordOf(config.receivers.at(0).type), type) << url;
  }
}

TEST(WordsTest, GlobsHaveOnlyStarAndQuestionMark) {
  EXPECT_TRUE(GlobMatches("llm/*", "llm/a/b"));
  EXPECT_TRUE(GlobMatches("*a?c*", "xa损cx"));
  EXPECT_TRUE(GlobMatches("w[0].(x)", "w[0].(x)"));
  EXPECT_FALSE(GlobMatches("w[0]", "w0"));
  EXPECT_FALSE(GlobMatches("loss", "Loss"));
  EXPECT_FALSE(GlobMatches("a?", "a"));
  EXPECT_FALSE(GlobMatches("*a*a*a*a*a*a*a*a*a*a*b", std::string(1000, 'a')));
}

TEST(WordsTest, DurationsComeBackAsTheyWereWritten) {
  for (const char* text : {"0s", "500ms", "1s500ms", "10m", "1h30m", "2d"}) {
    EXPECT_EQ(FormatDuration(ParseDuration(text).value()), text);
  }
  EXPECT_EQ(ParseDuration("1.5 hours").value(), 90min);
}

}  // namespace
}  // namespace summaryd
