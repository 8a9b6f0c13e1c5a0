#include <cstdlib>

#include "runtime/base/checksum.h"
#include "runtime/base/names.h"
#include "runtime/base/secrets.h"
#include "runtime/base/text.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

TEST(ChecksumTest, GivesThePublishedCheckValues) {
  EXPECT_EQ(Crc32c("123456789"), 0xE3069283);
  EXPECT_EQ(Crc32c("6789", Crc32c("12345")), 0xE3069283);
  // Short and long inputs take different paths.
  std::string text;
  for (uint32_t crc = 0; text.size() < 600;) {
    text += static_cast<char>(text.size() * 7);
    crc = Crc32c(text.substr(text.size() - 1), crc);
    EXPECT_EQ(Crc32c(text), crc);
  }
  EXPECT_EQ(StableHash("123456789"), 0x995DC9BBDF1939FA);
}

TEST(SecretsTest, MasksThePasswordOfEachUrlAndNothingElse) {
  for (const auto& [text, masked] : std::vector<std::pair<std::string, std::string>>{
           {"at postgres://me:hunter2@db:5432/x.", "at postgres://me:***@db:5432/x."},
           {"'redis://:p@ss@db' and s3://k:a/b+c@bucket",
            "'redis://:***@db' and s3://k:***@bucket"},
           {"https://ghp_0123456789abcdef@host/repo", "https://***@host/repo"},
           {"ssh://git@host:22/a https://host:8080/a@b http://[::1]/@", ""},
           {"://:// a:b@c", ""}}) {
    EXPECT_EQ(MaskUrlPasswords(text), masked.empty() ? text : masked);
  }
}

TEST(SecretsTest, MasksTheValuesOfVariablesThatLookSecret) {
  for (const auto& [name, value] : {std::pair("A_TOKEN", "hf_abcdef"),
                                    {"DBPASSWORD", "s3cr"},
                                    {"A_KEY", "/"},
                                    {"TOKENIZERS_PARALLELISM", "disabled"},
                                    {"USE_AUTH", "false"}}) {
    setenv(name, value, 1);
  }
  EXPECT_EQ(MaskOwnSecrets("hf_abcdef s3cr / disabled false"), "*** *** / disabled false");
}

TEST(TextTest, RefusesEachFormOfBadUtf8) {
  EXPECT_TRUE(IsUtf8("aé损\U0010FFFF"));
  for (const char* bad :
       {"\x80", "\xC0\x80", "\xE6\x8D", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xFF"}) {
    EXPECT_FALSE(IsUtf8(bad)) << Printable(bad);
  }
}

TEST(TextTest, RepairsAndCutsBetweenCharacters) {
  EXPECT_EQ(RepairUtf8("a\xFFz"), "a\uFFFDz");
  EXPECT_EQ(RepairUtf8("a损失", 5), "a损");
}

TEST(TextTest, KeepsEscapeSequencesOffTheTerminal) {
  EXPECT_EQ(Printable("a\n\x1b[2J\xFFé"), "a\\x0a\\x1b[2J\\xffé");
  EXPECT_EQ(Printable("abcdef", 3), "abc...");
}

TEST(RunNameTest, NormalizesWhatStaysInside) {
  EXPECT_EQ(Must(RunName::Parse("./a//b.../..c/")).path(), "a/b.../..c");
}

TEST(RunNameTest, RefusesWhatCouldLeaveOrCollide) {
  EXPECT_THAT(RunName::Parse("a/../b").status(), FailsWith("leave the logdir"));
  EXPECT_THAT(RunName::Parse("./.").status(), FailsWith("no folder"));
  EXPECT_THAT(RunName::Parse("a/.summaryd-lock").status(), FailsWith("reserved"));
  EXPECT_THAT(RunName::Parse("a\xFF").status(), FailsWith("UTF-8"));
}

TEST(AddressTest, KnowsLoopback) {
  for (const char* address :
       {"localhost:1", "LOCALHOST:1", "127.9.9.9:1", "[::1]:1", "0.0.0.0:1"}) {
    ASSERT_OK(CheckAddress(address));
    EXPECT_TRUE(IsLoopback(HostOf(address))) << address;
  }
  for (const char* host :
       {"127.0.0.1.example", "localhost.example", "192.0.2.1", "[2001:db8::1]"}) {
    EXPECT_FALSE(IsLoopback(host)) << host;
  }
}

TEST(AddressTest, NeedsAHostAndAPort) {
  for (const char* address :
       {"host", ":7006", "host:", "host:65536", "host:+1", "unix:", "a b:1"}) {
    EXPECT_THAT(CheckAddress(address), FailsWith("neither")) << address;
  }
}

}  // namespace
}  // namespace summaryd
