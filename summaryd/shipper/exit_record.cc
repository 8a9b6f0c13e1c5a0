#include "summaryd/shipper/exit_record.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/cgroup.h"
#include "runtime/base/clock.h"
#include "runtime/spool/peers.h"
#include "runtime/spool/preemption.h"

namespace summaryd {
namespace {

// A job that outlives an out-of-memory kill by this long, or twice that at most, did not end of it.
constexpr double kOomKillLastsSeconds = 10;
// Later than this after a job's end, its cgroup may be counting the kills of other jobs.
constexpr double kLatestOomCheckSeconds = 60;

bool RanOutOfMemory(spool::OomKills& kills, double ended_unix_seconds) {
  if (kills.verdict == spool::OomKills::kUnread) {
    const bool rose = UnixSeconds() < ended_unix_seconds + kLatestOomCheckSeconds &&
                      ReadOomKills(kills.file.Load()) > kills.outlived.load();
    kills.verdict = rose ? spool::OomKills::kRose : spool::OomKills::kSame;
  }
  return kills.verdict == spool::OomKills::kRose;
}

// Returns the signal that would explain it if the writer were killed at that time, or else 0.
uint32_t NoticeBehindKill(const spool::StreamControl& control, double unix_seconds) {
  const bool is_preempted = spool::WasPreempted(control.notice, control.steps_since_notice.load(),
                                                spool::Ending::kKill, unix_seconds);
  return is_preempted && control.death_is_normal == 0 ? control.notice.signal.load() : 0;
}

v1::Exit ExitAsTheWriterLeftIt(const spool::StreamControl& control, double ended_unix_seconds) {
  v1::Exit exit;
  if (control.closed == 1 && control.ended_by_signal == 0) {
    if (!exit.ParseFromString(control.exit.Load())) exit.Clear();
    return exit;
  }
  exit.set_notice_signal(NoticeBehindKill(control, ended_unix_seconds));
  if (control.death_is_normal == 0 && exit.notice_signal() == 0) {
    exit.set_kind(v1::Exit::KIND_DIED);
  } else {
    exit.set_cut_short(true);
  }
  return exit;
}

}  // namespace

v1::Record PeekAtExit(const v1::StreamHeader& header, const spool::StreamControl& control) {
  v1::Record record;
  record.set_sequence(spool::kMaxSequence);
  record.set_step(control.last_step);
  const double alive = control.alive_unix_seconds;
  const double started = header.started_unix_seconds();
  const double ended = std::isfinite(alive) ? std::max(alive, started) : started;
  record.set_wall_time_unix_seconds(ended);
  v1::Exit& exit = *record.mutable_exit() = ExitAsTheWriterLeftIt(control, ended);
  if (exit.notice_signal() != 0 && control.notice.follows_peer != 0) {
    exit.Clear();
    exit.set_kind(v1::Exit::KIND_DIED);
    exit.set_follows_peer(true);
  }
  return record;
}

v1::Record ExitRecordOf(const v1::StreamHeader& header, spool::StreamControl& control) {
  v1::Record record = PeekAtExit(header, control);
  v1::Exit& exit = *record.mutable_exit();
  const bool follows_notice = exit.notice_signal() != 0;
  const bool is_ordinary = exit.kind() == v1::Exit::KIND_NORMAL && !follows_notice;
  if (is_ordinary || !RanOutOfMemory(control.oom_kills, record.wall_time_unix_seconds()))
    return record;
  // Slurm and systemd send SIGTERM to what an out-of-memory kill leaves of a job.
  if (follows_notice) {
    exit.Clear();
    exit.set_kind(v1::Exit::KIND_DIED);
  }
  exit.set_out_of_memory(true);
  return record;
}

bool FollowLiveStream(v1::StreamHeader& header, spool::StreamControl& control) {
  const double now = UnixSeconds();
  if (spool::OomKills& kills = control.oom_kills;
      now > kills.read_unix_seconds + kOomKillLastsSeconds) {
    kills.read_unix_seconds = now;
    kills.outlived = kills.last_read.exchange(ReadOomKills(kills.file.Load()).value_or(0));
  }
  spool::Recount(control.peers, now);
  const uint32_t signal = control.notice.follows_peer == 0 ? NoticeBehindKill(control, now) : 0;
  if (signal == header.notice_signal()) return false;
  header.set_notice_signal(signal);
  return true;
}

}  // namespace summaryd
