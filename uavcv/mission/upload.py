"""Replace a vehicle's mission: write it, read it back, and confirm that it is current.

PX4 stages an upload, activates it on the last item, and checks its feasibility afterwards.
ArduPilot truncates the mission on MISSION_COUNT, overwrites each item on arrival, and keeps its
current index. Nothing here arms, takes off or changes the flight mode.
"""

import math
import re
import time
from functools import partial

from uavcv.core.errors import UavcvError, warn
from uavcv.mission.items import (
    DO_CHANGE_SPEED,
    FRAME_GLOBAL_RELATIVE_ALT,
    NAV_WAYPOINT,
    MissionItem,
    build_home_item,
    iter_flight_items,
)
from uavcv.mission.mavlink import LinkError, MavlinkConnection, Message, get_enum_name, mavlink
from uavcv.mission.route import Route, Waypoint

FEASIBILITY_DELAY_S = 1.5
"""For this long after an upload, PX4's mission_state may still describe the previous mission."""
FEASIBILITY_TIMEOUT_S = 3.0
"""PX4 also reports MISSION_STATE_NO_MISSION while its check is pending."""
_ITEM_REQUESTS = ("MISSION_REQUEST", "MISSION_REQUEST_INT")
_BUSY_RESULTS = (mavlink.MAV_MISSION_ERROR, mavlink.MAV_MISSION_DENIED)
_REJECTION_PATTERN = re.compile("mission rejected|geofence violation|mission check failed", re.I)
_MISSION_MODE_ACTIVE = 1
_RECOVERY_HINT = "take control, or upload a mission from the ground station"


class TransferError(LinkError):
    """The link failed during an upload, so the vehicle's mission may have changed."""


class MissionUploader:
    def __init__(self, link: MavlinkConnection) -> None:
        self.link = link
        self.reached: list[Waypoint] = []
        """The uploaded waypoints that the vehicle has reached."""
        self._pending_by_index: dict[int, Waypoint] = {}
        self._first_index = int(link.is_ardupilot)  # ArduPilot's item 0 is its home position.
        self._statuses: list[Message] = []
        """MISSION_CURRENT messages since the last step of an upload."""
        self._rejection_text = ""
        self._is_transfer_open = self._should_resume = False
        link.on_message = self._handle_message

    def _handle_message(self, message: Message) -> None:
        match message.get_type():
            case "MISSION_ITEM_REACHED":  # The messages for earlier items may have been lost.
                indices = [index for index in self._pending_by_index if index <= message.seq]
                self.reached += map(self._pending_by_index.pop, indices)
            case "MISSION_CURRENT" if self._is_transfer_open:
                self._statuses.append(message)
            case "STATUSTEXT" if _REJECTION_PATTERN.search(message.text):
                self._rejection_text = message.text.strip()

    def upload(self, route: Route) -> bool:
        """Make `route` the current mission. Return False if the vehicle is not executing it."""
        items = [build_home_item(route)] * self._first_index + list(iter_flight_items(route))
        indices = [index for index, item in enumerate(items) if item.command == NAV_WAYPOINT]
        waypoints_by_index = dict(zip(indices[self._first_index :], route.waypoints, strict=True))
        # The vehicle holds at a photo waypoint, so it cannot pass that index unreported.
        max_start_index = min(
            index for index, point in waypoints_by_index.items() if point.takes_photo
        )
        if self.link.is_ardupilot:
            status = self._request_status()
            self._should_resume |= status.mission_state == mavlink.MISSION_STATE_ACTIVE
            self._pending_by_index = {}
        if self._is_transfer_open:  # PX4 would continue the failed transfer with the new items.
            self.link.send_message("MISSION_ACK", mavlink.MAV_MISSION_OPERATION_CANCELLED)
        self._is_transfer_open = True
        self._write_items(items)
        self._pending_by_index, self._statuses, self._rejection_text = {}, [], ""
        write_time = time.monotonic()
        try:
            self._verify_items(items)
            if self.link.is_ardupilot:
                status = self._activate_ardupilot(len(items), max_start_index)
            else:
                status = self._confirm_px4(len(items), max_start_index, write_time)
        except LinkError as error:
            raise TransferError(
                f"{error}; the new mission was sent but is not confirmed: {_RECOVERY_HINT}"
            ) from error
        self._pending_by_index = waypoints_by_index
        self._is_transfer_open = self._should_resume = False
        return status.mission_state in (mavlink.MISSION_STATE_ACTIVE, mavlink.MISSION_STATE_UNKNOWN)

    def _write_items(self, items: list[MissionItem]) -> None:
        index = -1  # Of the last item requested; -1 until MISSION_COUNT is answered.

        def send_request() -> None:
            if index < 0:
                self.link.send_message("MISSION_COUNT", len(items))
                return
            # Without a current item, PX4 clamps its previous index to the return to launch.
            is_current = index == 0
            item = items[index]
            fields = index, item.frame, item.command, is_current, 1, *_encode_parameters(item)
            self.link.send_message("MISSION_ITEM_INT", *fields)

        def is_response(message: Message) -> bool:
            if message.get_type() in _ITEM_REQUESTS:
                return bool(message.seq == index + 1 < len(items))
            if message.get_type() != "MISSION_ACK":
                return False
            if message.type == mavlink.MAV_MISSION_ACCEPTED:
                return index == len(items) - 1
            if index < 0 and message.type in _BUSY_RESULTS:  # Another transfer is in progress.
                return False
            return bool(message.type != mavlink.MAV_MISSION_INVALID_SEQUENCE)  # A duplicate.

        def describe_state() -> str:
            if self.link.is_ardupilot:
                return (
                    f"ArduPilot may hold a partial mission of old and new items: {_RECOVERY_HINT}"
                )
            if index == len(items) - 1:
                return f"PX4 may hold either the previous or the new mission: {_RECOVERY_HINT}"
            return "PX4 keeps its previous mission"

        while True:
            subject = "acceptance of MISSION_COUNT" if index < 0 else f"response to item {index}"
            try:
                response = self.link.request_response(send_request, is_response, subject)
            except LinkError as error:
                raise TransferError(f"{error}; {describe_state()}") from error
            if response.get_type() == "MISSION_ACK":
                break
            index = response.seq
        # ArduPilot answers a retransmitted last item with an error. The read-back decides then.
        final_results = mavlink.MAV_MISSION_ACCEPTED, mavlink.MAV_MISSION_ERROR
        if index == len(items) - 1 and response.type in final_results:
            return
        if index < 0 and response.type == mavlink.MAV_MISSION_NO_SPACE:
            raise UavcvError(
                f"{self.link.name}: the autopilot cannot store {len(items)} mission items, and"
                " keeps its previous mission; lower --max-items"
            )
        is_cancelled = response.type == mavlink.MAV_MISSION_OPERATION_CANCELLED
        raise (TransferError if is_cancelled else UavcvError)(
            f"{self.link.name}: the autopilot rejected the mission at item {max(index, 0)} with"
            f" {get_enum_name('MAV_MISSION_RESULT', response.type)}; {describe_state()}"
        )

    def _verify_items(self, items: list[MissionItem]) -> None:
        def request_item(index: int) -> Message:
            return self.link.request_response(
                partial(self.link.send_message, "MISSION_REQUEST_INT", index),
                lambda message: message.get_type() == "MISSION_ITEM_INT" and message.seq == index,
                f"read-back of item {index}",
            )

        item_count = self.link.request_response(
            partial(self.link.send_message, "MISSION_REQUEST_LIST"),
            lambda message: message.get_type() == "MISSION_COUNT",
            "read-back of the item count",
        ).count
        stored_items = [request_item(index) for index in range(item_count)]
        self.link.send_message("MISSION_ACK", mavlink.MAV_MISSION_ACCEPTED)
        pairs = list(zip(items, stored_items, strict=False))[self._first_index :]
        if item_count != len(items) or not all(_is_same_item(*pair) for pair in pairs):
            raise UavcvError(
                f"{self.link.name}: the stored mission differs from the one sent; {_RECOVERY_HINT}"
            )

    def _request_status(self) -> Message:
        return self.link.request_message("MISSION_CURRENT", lambda _: True, "mission state")

    def _has_started(self, item_count: int, max_start_index: int) -> bool:
        """Whether a status shows the new mission at its start. Old firmware reports total 0."""
        totals = 0, item_count, item_count - self._first_index
        return any(
            status.total in totals and status.seq <= max_start_index for status in self._statuses
        )

    def _set_current_item(
        self, item_count: int, max_start_index: int, resume: bool = False
    ) -> None:
        command = mavlink.MAV_CMD_DO_SET_MISSION_CURRENT
        self.link.drain_messages()
        self._statuses = []
        result = self.link.request_response(
            partial(self.link.send_command, command, self._first_index, resume),
            lambda message: message.get_type() == "COMMAND_ACK" and message.command == command,
            "acknowledgement of the current item",
        ).result
        if result not in (mavlink.MAV_RESULT_ACCEPTED, mavlink.MAV_RESULT_UNSUPPORTED):
            raise UavcvError(
                f"{self.link.name}: the autopilot stored the mission but refused to make it"
                f" current, with {get_enum_name('MAV_RESULT', result)}; {_RECOVERY_HINT}"
            )

        def send_request() -> None:
            if result == mavlink.MAV_RESULT_UNSUPPORTED:  # Older firmware has only the message.
                self.link.send_message("MISSION_SET_CURRENT", self._first_index)
            self.link.send_command(
                mavlink.MAV_CMD_REQUEST_MESSAGE, mavlink.MAVLINK_MSG_ID_MISSION_CURRENT
            )

        self.link.request_response(
            send_request,
            lambda _: self._has_started(item_count, max_start_index),
            "confirmation of the current item",
        )

    def _activate_ardupilot(self, item_count: int, max_start_index: int) -> Message:
        self._set_current_item(item_count, max_start_index)
        status = self._request_status()
        # A running mission completes if it is truncated below its index, and then stays stopped.
        # Resuming starts the item in any flight mode, so it is limited to that case.
        if (
            self._should_resume
            and self.link.is_armed
            and status.mission_mode == _MISSION_MODE_ACTIVE
            and status.mission_state == mavlink.MISSION_STATE_NOT_STARTED
        ):
            self._set_current_item(item_count, max_start_index, resume=True)
            status = self._request_status()
        self._check_feasibility(status)
        return status

    def _confirm_px4(self, item_count: int, max_start_index: int, write_time: float) -> Message:
        for _ in self.link.receive_messages(write_time + FEASIBILITY_DELAY_S - time.monotonic()):
            pass
        deadline = time.monotonic() + FEASIBILITY_TIMEOUT_S
        status = self._request_status()
        while (
            status.mission_state == mavlink.MISSION_STATE_NO_MISSION and time.monotonic() < deadline
        ):
            for message in self.link.receive_messages(FEASIBILITY_TIMEOUT_S / 10):
                status = message if message.get_type() == "MISSION_CURRENT" else status
        self._check_feasibility(status)
        # PX4 has been flying the mission since the write. Setting the index again would rewind it.
        if not self._has_started(item_count, max_start_index):
            self._set_current_item(item_count, max_start_index)
        if status.mission_state == mavlink.MISSION_STATE_UNKNOWN:
            warn(
                f"{self.link.name}: this firmware reports no mission_state; confirm in the ground"
                " station that the mission passed PX4's feasibility check"
            )
        return status

    def _check_feasibility(self, status: Message) -> None:
        if status.mission_state == mavlink.MISSION_STATE_NO_MISSION or (
            status.mission_state == mavlink.MISSION_STATE_UNKNOWN and self._rejection_text
        ):
            reason = self._rejection_text or "MISSION_STATE_NO_MISSION, as for a geofence violation"
            raise UavcvError(
                f"{self.link.name}: the autopilot stored the mission but will not fly it"
                f" ({reason}), and the previous mission is gone; {_RECOVERY_HINT}"
            )


def _encode_parameters(item: MissionItem) -> tuple[float, ...]:
    """Return param1 to param4, x, y and z. Only coordinates are scaled to 1e-7 degrees."""
    *parameters, x, y, z = (math.nan if value is None else value for value in item.parameters)
    scale = 1e7 if item.command == NAV_WAYPOINT else 1
    return *parameters, round(x * scale), round(y * scale), z


def _is_same_item(item: MissionItem, stored: Message) -> bool:
    """Compare only what determines the flight: autopilots change the parameters they ignore."""
    _, param2, _, _, x, y, z = _encode_parameters(item)
    if item.command != stored.command:
        return False
    if item.command == DO_CHANGE_SPEED:
        return bool(abs(stored.param2 - param2) < 0.02)
    return item.frame != FRAME_GLOBAL_RELATIVE_ALT or (
        stored.frame in (FRAME_GLOBAL_RELATIVE_ALT, mavlink.MAV_FRAME_GLOBAL_RELATIVE_ALT_INT)
        and max(abs(stored.x - x), abs(stored.y - y)) < 2
        and abs(stored.z - z) < 0.02
    )
