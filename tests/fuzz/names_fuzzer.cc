// Text, tags, run names, addresses and file names.
#include <google/protobuf/wrappers.pb.h>

#include <filesystem>

#include "runtime/base/names.h"
#include "runtime/base/text.h"
#include "runtime/spool/format.h"
#include "runtime/writer/destination.h"
#include "summaryd/events/event_file_name.h"
#include "tests/fuzz/fuzzing.h"

namespace summaryd {

void Fuzz(std::string_view input) {
  const std::string text(input);
  google::protobuf::BytesValue bytes;
  bytes.set_value(text);
  Require(IsUtf8(input) ==
          google::protobuf::StringValue().ParseFromString(bytes.SerializeAsString()));
  Require(IsUtf8(RepairUtf8(input, 50)) && IsUtf8(Printable(input)));
  Require(!CheckTag(input).ok() || IsUtf8(input));

  if (const absl::StatusOr<RunName> name = RunName::Parse(input); name.ok()) {
    Require((std::filesystem::path("/logs") / name->path()).lexically_normal() ==
            "/logs/" + name->path());
  }
  Require(RunName::Parse(DeriveRunName("/home/" + text, "/home")).ok());
  if (CheckAddress(input).ok()) IsLoopback(HostOf(input));

  if (const auto segment = spool::SegmentName::Parse(spool::Lane::kData, input)) {
    Require(segment->Format(spool::Lane::kData) == input);
  }
  Require(!IsEventFile(input) || NextEventFileName({text}, 1'800'000'000, "host", "") > text);
}

}  // namespace summaryd
