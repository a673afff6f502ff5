#include "client/hold.h"

#include "common/proto_time.h"

namespace lockstep {

Hold::Hold(Connection& connection)
    : id_(RandomHex() + RandomHex()), renewer_([this, &connection] {
        for (absl::Duration pause = absl::Seconds(1);
             !end_.WaitForNotificationWithTimeout(pause);) {
          const absl::StatusOr<v1::Hold> renewed = connection.RenewHold(id_, /*ends=*/false);
          pause = renewed.ok() ? FromProto(renewed->duration()) / 8 : absl::Seconds(1);
        }
        connection.RenewHold(id_, /*ends=*/true).IgnoreError();
      }) {}

}  // namespace lockstep
