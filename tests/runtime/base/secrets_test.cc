#include "runtime/base/secrets.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

// Each "***" of a text stands for `secret`, and all else must stay as it is.
void ExpectMasks(std::string (*mask)(std::string_view), const std::string& secret,
                 std::initializer_list<const char*> texts) {
  for (const char* masked : texts) {
    EXPECT_EQ(mask(absl::StrReplaceAll(masked, {{"***", secret}})), masked);
    EXPECT_EQ(mask(masked), masked);
  }
}

TEST(SecretsTest, MasksEachValueOfAQuery) {
  ExpectMasks(MaskOwnSecrets, "s3cr%2Ft",
              {"403 for url: https://b.s3.example/a.tar?X-Amz-Credential=***&X-Amz-Signature=***",
               "Max retries exceeded with url: /data/x?sv=***&sig=*** (Caused by Timeout)",
               "cannot open 'https://host/x?unknown=***&empty=&b=***'.", "(https://host/x?***)",
               R"({"url": "s3://bucket/k?a=***&amp;b=***"})", "https://host/cb#access_token=***",
               "postgres://me:***@db/x?password=***, again", "https://host/a?x=***\nnext line"});
  ExpectMasks(MaskOwnSecrets, "YWJj/ZGVm+Zw==", {"https://host/x?sig=***&b=***"});
}

TEST(SecretsTest, MasksAValueThatHasASecretName) {
  ExpectMasks(MaskOwnSecrets, "hunter",
              {R"(load("gpt2", token="***", revision="main"))", R"(os.environ["HF_TOKEN"] = "***")",
               R"(os.environ.setdefault('WANDB_API_KEY', '***'))", R"(password: str = "***")",
               R"({"api_key": "***", "name": "run"})", R"(get(url, auth=("***", "***")))",
               R"(token = os.getenv("HF_TOKEN", "***"))", R"(login("***"))", R"(secret = f"***")",
               R"(apiKey = "***)", R"('x = f(token=\'***\')')", "host=db password=*** user=me",
               "AccountName=a;AccountKey=***;x=y", "train.py --hf-token *** --lr 3",
               "Command '['curl', '--token', '***', '-s']' failed"});
}

TEST(SecretsTest, MasksAHeaderAndKeepsWhatFollowsIt) {
  for (const auto mask : {MaskOwnSecrets, MaskSourceLine}) {
    ExpectMasks(
        mask, "my-cluster-pass",
        {"Command '['curl', '-H', 'Authorization: Bearer ***']' returned 1",
         R"(f("Authorization: Basic ***", x))", R"(f("Authorization: Token " + "***", x))"});
    ExpectMasks(mask, "hunter22", {"x = f(y)  # password: ***", "# password = ***"});
  }
  ExpectMasks(MaskSourceLine, "", {R"(f(f"Authorization: Bearer {key}", x))"});
}

TEST(SecretsTest, MasksTheSecretArgumentsOfACommand) {
  EXPECT_EQ(MaskArguments("hunter, my-pass-2027, me:pw12, abcd",
                          {"--db-password", "hunter", "-p", "my-pass-2027", "--user", "me:pw12",
                           "MYSQL_PWD=abcd"}),
            "***, ***, ***, ***");
  EXPECT_EQ(MaskArguments("swordfish, 12345", {"db.pass=swordfish", "--password", "12345"}),
            "***, ***");
  const std::string plain = "label, 29500, data/x1.bin, alice, true";
  EXPECT_EQ(MaskArguments(plain, {"--label_key", "label", "-p", "29500", "-p", "data/x1.bin",
                                  "--user", "alice", "--use_auth_token=true"}),
            plain);
}

TEST(SecretsTest, MasksTokensByTheirShape) {
  ExpectMasks(MaskOwnSecrets, "AbCdEfGhIjKlMnOpQrSt12",
              {"bad hf_*** here", "ghp_***", "key sk-***.", "AKIA***", "sent Bearer ***",
               "https://hooks.slack.com/***", "unknown '***'"});
  ExpectMasks(MaskOwnSecrets, "0123456789abcdef0123456789abcdef01234567", {R"(init(key="***"))"});
}

TEST(SecretsTest, MasksWhatCouldBeAPasswordInASourceLine) {
  ExpectMasks(MaskSourceLine, "hunter2",
              {R"(x = torch.log(fetch("db", "***")["labels"]))", R"(f("host=a password=***"))"});
  ExpectMasks(MaskOwnSecrets, "hunter2",
              {"Caught KeyError in DataLoader worker process 0.\nOriginal Traceback:\n"
               "  File \"/a/train2.py\", line 7, in get\n    row = connect('db', '***')\n"
               "KeyError: 'layer12'\n"});
}

TEST(SecretsTest, LeavesOrdinaryTextAlone) {
  ExpectMasks(MaskOwnSecrets, "",
              {"", "Did you mean 'x'? Pass strict=False.", "KeyError: 'token'",
               R"(Missing key(s) in state_dict: "model.layers.0.self_attn.q_proj.weight")",
               "hf_hub_download() got an unexpected keyword argument 'use_auth_token'",
               "'Qwen2VLForConditionalGeneration' object has no attribute 'lm_head'",
               "see https://pytorch.org/docs/notes/cuda.html#environment-variables?",
               "Pass token=True, or log in", "Invalid token: it's expired and can't be used",
               "No such file: '/scratch/run_2024_lr3e-4/ckpt-100.pt'", "shape (?, 3) and a&b=c"});
  ExpectMasks(MaskSourceLine, "",
              {R"(y = torch.einsum("bhqd,bhkd->bhqk", q, k) / batch["attention_mask"].sum())",
               R"(loss = F.kl_div(a, b, reduction="batchmean").astype("bfloat16").to("cuda:0"))",
               R"(x = f(pad_token="<pad>", key="loss", token=args.token))",
               R"(token = os.environ["HF_TOKEN"])", R"(z = a["x"]+b2/c10["y"]*w["fc1.weight"])"});
}

TEST(SecretsTest, TakesALongTextWithManyMarks) {
  for (const char* piece : {"?a=", "token=", "token='", "'", "://", "hf_", "token(", "token "}) {
    std::string text;
    while (text.size() < 100'000) text += piece;
    EXPECT_FALSE(MaskSourceLine(text).empty()) << piece;
  }
}

TEST(MaskCommandTest, MasksKeysUnderAnyName) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"--wandb", "0123456789abcdef0123456789abcdef01234567"}, "--wandb ***"},
      {{"--comet=Zq8Lm3Xv9Tb2Kd7Rw4Yh6Np1C"}, "--comet=***"},
      {{"--dsn", "me:hunter@host/x"}, "--dsn me:***@host/x"},
      {{"--env=FOO_TOKEN=letters"}, "--env=FOO_TOKEN=***"},
      {{"--opts", "DB.PASSWORD", "hunter", "api_key", "letters"},
       "--opts DB.PASSWORD *** api_key ***"},
      {{"--creds", "me:hunter"}, "--creds ***"},
      {{"--db_pass", "P4ss:w0rd@2024x"}, "--db_pass ***"},
      {{"--id", "Zq8Lm3Xv9Tb2Kd7Rw4Yh6Q=="}, "--id ***"},
      {{"-pHunter22"}, "-p***"},
      {{"--header", "X-Api-Key: letters"}, "--header 'X-Api-Key: ***'"}};
  for (const auto& [words, masked] : cases) EXPECT_EQ(MaskCommand(words), masked);
}

TEST(MaskCommandTest, LeavesSettings) {
  for (const char* line : {"--pool token train.yaml -patch_size=16 --name r50_1x_b8_e12_lr1e-4",
                           "--device cuda:0 --lr=3e-4 me@host:/data",
                           "--model meta-llama/Llama-3.1-8B-Instruct --out runs/2026-01-02_sweep",
                           "--rdzv_endpoint=node1:29500 --split train[:10%] --layer0_dim_x2_v1"}) {
    EXPECT_EQ(MaskCommand(absl::StrSplit(line, ' ')), line);
  }
}

}  // namespace
}  // namespace summaryd
