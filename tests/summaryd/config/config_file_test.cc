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
           {"group_wait", "groupwait", 1, R"(did you mean "group_wait"?)"},
           {"\"1m30s\"", "\"90\"", 1, "is not a duration"},
           {"\"1m30s\"", "\"-5s\"", 1, "is not a duration"},
           {"\"1m30s\"", "90", 1, R"(did you mean "90s"?)"},
           {"\"1m30s\"", "90s", 1, "go in double quotes"},
           {"\"1m30s\"", "“90s”", 1, "curly quotes"},
           {"\"webhook\"", "\"slakc\"", 4, R"(did you mean "slack"?)"},
           {"type = \"webhook\"\n", "", 2, "needs a type"},
           {"http:", "ftp:", 5, "not an http"},
           {"runs =", "run =", 8, R"(did you mean "runs"?)"},
           {"[\"llm/*\"]", "[]", 8, "would match nothing"},
           {"-inf", "zero", 9, "the choices are nan, +inf, -inf"},
           {"\"warning\"", "\"warn\"", 10, R"(did you mean "warning"?)"},
           {"\"warning\"", "\"ignore\"", 12, "opens no incident"},
           {"[\"team\"]", "[\"tema\"]", 11, R"(did you mean "team"?)"},
           {"stop = true", "stop = true\nSTOP = false", 13, "given twice"},
           {"stop = true", "max = 5", 12, R"(max needs on = "bound")"},
           {"stop = true", "in_a_row = 2.5", 12, "from 1 to 100"},
           {"\"second\"", "\"first\"", 14, "line 7 already has"},
           {"\"spike\"", "\"bound\"", 15, "needs min, max or both"},
           {"[[rule]]\nname = \"s", "[[rules]]\nname = \"s", 13, R"(did you mean "rule"?)"}}) {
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
