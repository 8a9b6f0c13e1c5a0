#include "summaryd/events/event_encoder.h"

#include <rapidcheck.h>

#include <bit>

#include "runtime/wire/encode.h"
#include "summaryd/daemon/requests.h"
#include "summaryd/shipper/batch.h"
#include "tests/support/testing.h"

namespace summaryd {
namespace {

TEST(EventEncoderTest, AScalarsShortWayGivesTheBytesOfTheLongOne) {
  EXPECT_TRUE(
      rc::check([](int64_t step, uint64_t value_bits, uint32_t sequence, uint64_t stream_id) {
        const std::string tag(*rc::gen::element(1, 100, 119, 120, 121, 127, 128, 1024), 'x');
        const std::string logged =
            EncodeScalar({.tag = tag, .step = step, .wall_time_unix_seconds = 1.5},
                         std::bit_cast<double>(value_bits));
        const Position position = {.stream_id = stream_id, .sequence = uint64_t{sequence} + 1};
        Batch batch;
        batch.Add({.kind = spool::Entry::Kind::kRecord,
                   .first_sequence = 0,
                   .sequence = position.sequence,
                   .record = logged});
        const std::string request = std::move(batch).Finish({});
        std::string_view bytes;
        RC_ASSERT(RecordCursor(request).Next(bytes));

        v1::Record record;
        PlainScalar scalar;
        RC_ASSERT(ParseRecord(bytes, 0, record).ok());
        RC_ASSERT(!ParsePlainScalar(bytes.substr(0, bytes.size() - 1), scalar));
        RC_ASSERT(ParsePlainScalar(bytes, scalar));
        std::string long_way;
        std::string short_way;
        AppendRecordEvent(record, tag, position, nullptr, long_way);
        AppendScalarEvent(scalar, stream_id, short_way);
        RC_ASSERT(short_way == long_way);
      }));
}

}  // namespace
}  // namespace summaryd
