// `summaryd tensorboard`. A signal ends it as it would any program, and TensorBoard follows.
#include <atomic>
#include <filesystem>

#include "runtime/base/text.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/origin.h"
#include "summaryd/cli/tensorboard.h"

namespace summaryd::cli {
namespace {

// Tells of each change in whether the daemon answers. TensorBoard shows the text of only a few
// kinds of error, and Not Found is one of them.
Reads WithVisibleErrors(Reads reads) {
  return [reads = std::move(reads), is_failing = std::make_shared<std::atomic<bool>>()](
             const ReadCall& call) -> absl::StatusOr<std::string> {
    absl::StatusOr<std::string> answer = reads(call);
    const bool fails = !answer.ok() && !absl::IsNotFound(answer.status()) &&
                       !absl::IsInvalidArgument(answer.status());
    if (is_failing->exchange(fails) != fails)
      Tell(fails ? MessageOf(answer.status()) : "the daemon answers again");
    if (fails) return absl::NotFoundError(answer.status().message());
    return answer;
  };
}

absl::Status Show(TensorBoardFlags flags) {
  if (!flags.others.empty() && !flags.others[0].starts_with('-')) {
    if (!flags.logdir.empty() || !flags.address.empty())
      return Invalid("give one folder or one --address, and not %s too", Quoted(flags.others[0]));
    flags.logdir = flags.others[0];
    flags.others.erase(flags.others.begin());
  }
  std::erase(flags.others, "--");
  SUMMARYD_ASSIGN_OR_RETURN(const std::string program, FindTensorBoard(flags.program));
  SUMMARYD_ASSIGN_OR_RETURN(const Origin origin, OriginOf(flags.logdir, flags.address));
  const ReadCall first = {
      .caller = {}, .method = std::string(kDataProvider) + "GetExperiment", .request = ""};
  SUMMARYD_RETURN_IF_ERROR(origin.Explained(origin.reads(first).status()));
  SUMMARYD_ASSIGN_OR_RETURN(
      const std::unique_ptr<TensorBoard> board,
      TensorBoard::Start(
          {.program = program,
           .reads = WithVisibleErrors(origin.reads),
           .logdir = flags.logdir.empty() ? "" : std::filesystem::absolute(flags.logdir),
           .flags = flags.others}));
  board->Wait();
  return absl::OkStatus();
}

}  // namespace

int ShowTensorBoard(TensorBoardFlags flags) {
  const absl::Status status = Show(std::move(flags));
  return status.ok() ? 2 : Fail(status);  // TensorBoard does not end by itself unless it fails.
}

}  // namespace summaryd::cli
