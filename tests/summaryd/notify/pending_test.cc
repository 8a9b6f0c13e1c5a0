#include "summaryd/notify/pending.h"

#include "tests/support/testing.h"

namespace summaryd {
namespace {

using v1::Incident;

Incident ToldAsAWarning() {
  Incident incident;
  incident.set_severity(Incident::SEVERITY_WARNING);
  MutableDeliveryOf(incident, "").set_severity(Incident::SEVERITY_WARNING);
  return incident;
}

TEST(PendingTest, AStopGetsAMessageThoughTheSeverityStays) {
  Incident incident = ToldAsAWarning();
  EXPECT_FALSE(PendingFor({}, incident, /*live=*/false, 0));
  incident.set_alarms(1);
  EXPECT_EQ(PendingFor({}, incident, /*live=*/false, 0)->event, Message::Event::kEscalated);
}

TEST(PendingTest, ASilenceHoldsBackNeitherAResolveNorAlertmanagersRenewal) {
  Incident incident = ToldAsAWarning();
  incident.set_severity(Incident::SEVERITY_CRITICAL);
  Receiver alertmanager;
  alertmanager.type = Receiver::Type::kAlertmanager;
  EXPECT_FALSE(DespiteSilence({}, incident, 60));
  EXPECT_FALSE(DespiteSilence(alertmanager, incident, 59));
  EXPECT_EQ(DespiteSilence(alertmanager, incident, 60), Message::Event::kRepeated);
  incident.set_state(Incident::STATE_RESOLVED);
  EXPECT_EQ(DespiteSilence({}, incident, 0), Message::Event::kResolved);
}

}  // namespace
}  // namespace summaryd
