#include "runtime/writer/open_stream.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""ms;

// With one fresh try after it, this leaves the process time to exit within the 10 s promised.
constexpr Duration kDeliveryDeadline = 7500ms;
// A daemon that just went away may be restarting, so it gets this long from then. One that has been
// away for longer gets only the time of a fresh try.
constexpr double kRestartSeconds = 5;
constexpr Duration kFreshTry = 1000ms;

// Sleeps until the Shipper reports progress. `give_up` is asked after `done`.
bool Await(OpenStream& stream, Instant deadline, absl::FunctionRef<bool()> done,
           absl::FunctionRef<bool()> give_up) {
  spool::StreamControl& control = stream.writer->control();
  while (true) {
    const uint32_t changes = control.changes;
    // Asked first: the Shipper posts its notices before it reports the progress.
    const bool finished = done();
    bool has_helper = true;
    {
      const WritersLock lock;
      stream.link->PrintNotices();
      if (!finished) has_helper = stream.link->SuperviseHelper();
    }
    if (finished) return true;
    if (!has_helper || give_up() || Now() >= deadline) return false;
    spool::WaitForBump(control.changes, changes, std::min<Duration>(deadline - Now(), 50ms));
  }
}

}  // namespace

bool AwaitFlush(OpenStream& stream, uint32_t request, Instant deadline, Interrupted interrupted) {
  const spool::StreamControl& control = stream.writer->control();
  return Await(
      stream, deadline,
      [&] {
        return static_cast<int32_t>(control.flush_done - request) >= 0 || control.delivered != 0;
      },
      [&] { return control.away_since_unix_seconds != 0 || interrupted(); });
}

bool AwaitDelivery(OpenStream& stream, Instant since, Interrupted interrupted) {
  const spool::StreamControl& control = stream.writer->control();
  Duration patience = kDeliveryDeadline;
  {
    // As when close() is followed by another, or by the report of an exception.
    const WritersLock lock;
    if (since < stream.link->GaveUpAt(stream.address) + kDeliveryDeadline) patience = kFreshTry;
  }
  const auto hopeless = [&] {
    const double away_since = control.away_since_unix_seconds;
    return away_since != 0 && UnixSeconds() > away_since + kRestartSeconds &&
           Now() > since + kFreshTry;
  };
  if (Await(
          stream, since + patience, [&] { return control.delivered != 0; },
          [&] { return hopeless() || interrupted(); })) {
    return true;
  }
  const WritersLock lock;
  stream.link->NoteGivingUp(stream.address);
  Tell(absl::StrFormat(
      "run %s is not fully delivered (%s waiting). The data is safe in %s, and `summaryd sync` or "
      "the next job on this host delivers it",
      Quoted(stream.run), Plural(spool::Backlog(control), "record"), stream.link->dir()->path()));
  return false;
}

}  // namespace summaryd
