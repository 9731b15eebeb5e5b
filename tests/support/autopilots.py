"""Mock PX4 and ArduCopter autopilots on a loopback UDP port, modeled on their source.

PX4: src/modules/mavlink/mavlink_mission.cpp and src/modules/navigator/mission_base.cpp.
ArduPilot: libraries/GCS_MAVLink/{MissionItemProtocol,GCS_Common}.cpp and AP_Mission.cpp.
Both start in flight, at item 30 of a survey of 40 items. Their timers are shorter than real ones.
"""

import random
import socket
import threading
import time
from collections import Counter
from contextlib import suppress

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from tests.support.flights import to_lonlat

HOST, GCS_SYSTEM_ID = "127.0.0.1", 255
SURVEY_ITEM_COUNT, SURVEY_INDEX = 40, 30
TELEMETRY_PERIOD_S, FEASIBILITY_CHECK_S = 0.05, 0.1
WAYPOINT, RETURN = mavlink.MAV_CMD_NAV_WAYPOINT, mavlink.MAV_CMD_NAV_RETURN_TO_LAUNCH


def encode_location(point_m):
    """Return (latitude, longitude) in 1e-7 degrees for (east, north) from the test site."""
    return [round(degrees * 1e7) for degrees in to_lonlat(point_m)[0, ::-1]]


class Autopilot:
    """The shared transport and telemetry. Keyword arguments override the class attributes."""

    system_id, vehicle_type, capacity = 7, mavlink.MAV_TYPE_QUADROTOR, 500
    position_m, home_m = (0, 0), (0, 0)
    """None if the vehicle has no such position."""
    is_in_mission_mode = supports_set_current_command = True
    loss_rate = altitude_error_m = 0
    disconnect_index = rejected_index = None
    """The link fails after storing this item, or the item is rejected."""
    default_streams = ()

    def __init__(self, drop_counts=(), **settings):
        """`drop_counts` maps message types and command ids to the number of packets to lose."""
        assert all(hasattr(self, name) for name in settings)
        vars(self).update(settings)
        self.drop_counts, self.streams = Counter(dict(drop_counts)), set(self.default_streams)
        fields = 3, WAYPOINT, 0, 1, 0, 0, 0, 0
        self.mission = [
            mavlink.MAVLink_mission_item_int_message(0, 0, n, *fields, *encode_location((n, 0)), 60)
            for n in range(SURVEY_ITEM_COUNT)
        ]
        self.current_index, self.state = SURVEY_INDEX, mavlink.MISSION_STATE_ACTIVE
        self.missions, self.received, self.set_current_count = [], [], 0
        self.is_connected, self.has_returned_to_launch = True, False
        self.client_ids = self.next_index = self.incoming_count = self._address = None
        self._random, self._stop, self.lock = random.Random(0), threading.Event(), threading.Lock()
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind((HOST, 0))
        self._socket.settimeout(0.01)
        self.connection = f"udpout:{HOST}:{self._socket.getsockname()[1]}"
        self.mav = mavlink.MAVLink(self, self.system_id, 1)
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()
        self._socket.close()

    def _is_lost(self, key):
        self.drop_counts[key] -= 1
        is_dropped = self.drop_counts[key] >= 0 or self._random.random() < self.loss_rate
        return is_dropped or not self.is_connected

    def write(self, packet):
        name = mavlink.mavlink_map[int.from_bytes(packet[7:10], "little")].msgname
        if self._address and not self._is_lost(f"sent {name}"):
            self._socket.sendto(packet, self._address)

    def _serve(self):
        telemetry_time = 0
        while not self._stop.is_set():
            messages = []
            with suppress(TimeoutError, ConnectionError):
                packet, self._address = self._socket.recvfrom(2048)
                messages = self.mav.parse_buffer(packet) or []
            with self.lock:
                for message in messages:
                    is_command = message.get_type() == "COMMAND_LONG"
                    if not self._is_lost(message.command if is_command else message.get_type()):
                        self._dispatch(message)
                if time.monotonic() >= telemetry_time:
                    telemetry_time = time.monotonic() + TELEMETRY_PERIOD_S
                    self.update()

    def _dispatch(self, message):
        self.received.append(message)
        handler = getattr(self, f"handle_{message.get_type().lower()}", None)
        if handler and message.target_system == self.system_id:
            handler(message, (message.get_srcSystem(), message.get_srcComponent()))

    def update(self):
        self.mav.heartbeat_send(
            self.vehicle_type, self.firmware, mavlink.MAV_MODE_FLAG_SAFETY_ARMED, 0, 4
        )
        for message_id in self.streams:
            self.send_telemetry(message_id)
        if self.next_index is not None:
            self.request_item()

    def send_telemetry(self, message_id):
        if message_id == mavlink.MAVLINK_MSG_ID_GLOBAL_POSITION_INT:
            location = encode_location(self.position_m) if self.position_m else (0, 0)
            self.mav.global_position_int_send(0, *location, 60_000, 60_000, 0, 0, 0, 0)
        elif message_id == mavlink.MAVLINK_MSG_ID_HOME_POSITION and self.home_m:
            self.mav.home_position_send(*encode_location(self.home_m), *[0] * 4, [1] * 4, 0, 0, 0)
        elif message_id == mavlink.MAVLINK_MSG_ID_MISSION_CURRENT:
            self.send_mission_current()

    def handle_command_long(self, message, sender):
        result = mavlink.MAV_RESULT_ACCEPTED
        match message.command:
            case mavlink.MAV_CMD_REQUEST_MESSAGE:
                self.send_telemetry(message.param1)
            case mavlink.MAV_CMD_SET_MESSAGE_INTERVAL:
                self.streams.add(message.param1)
            case mavlink.MAV_CMD_DO_SET_MISSION_CURRENT if self.supports_set_current_command:
                if not self.set_current_index(int(message.param1), message.param2 == 1):
                    result = mavlink.MAV_RESULT_FAILED
            case _:
                result = mavlink.MAV_RESULT_UNSUPPORTED
        self.mav.command_ack_send(message.command, result, 0, 0, *sender)

    def handle_mission_set_current(self, message, sender):
        self.set_current_index(message.seq, False)

    def send_item(self, index, recipient):
        item = self.mission[index]
        item.target_system, item.target_component = recipient
        self.mav.send(item)

    def receive_item(self, item, sender):
        """Store the requested item, then request the next or complete the transfer."""
        if item.seq == self.rejected_index:
            self.next_index = None
            self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_UNSUPPORTED)
            return
        item.z += self.altitude_error_m
        self.store_item(item)
        self.is_connected = item.seq != self.disconnect_index
        self.next_index += 1
        if self.next_index < self.incoming_count:
            self.request_item()
            return
        self.next_index = None
        self.complete_transfer()
        self.missions.append(list(self.mission))
        self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_ACCEPTED)

    def advance_to(self, index):
        """Execute the items from `index` up to the next one that navigates."""
        self.current_index = next(
            item.seq for item in self.mission[index:] if item.command in (WAYPOINT, RETURN)
        )
        self.has_returned_to_launch |= self.mission[self.current_index].command == RETURN
        self.send_mission_current()

    def reach_waypoint(self):
        with self.lock:
            self.mav.mission_item_reached_send(self.current_index)
            self.advance_to(self.current_index + 1)


class Px4(Autopilot):
    """Stages an upload, activates it on the last item, and checks its feasibility afterwards."""

    firmware = mavlink.MAV_AUTOPILOT_PX4
    is_feasible = reports_state = True
    default_streams = (
        mavlink.MAVLINK_MSG_ID_GLOBAL_POSITION_INT,
        mavlink.MAVLINK_MSG_ID_HOME_POSITION,
        mavlink.MAVLINK_MSG_ID_MISSION_CURRENT,
    )
    _check_time = _download_index = None

    def update(self):
        if self._check_time and time.monotonic() >= self._check_time:
            self._check_time = None
            if not self.is_feasible:
                self.state = mavlink.MISSION_STATE_NO_MISSION
                self.mav.statustext_send(2, b"Geofence violation for waypoint 3\t")
            elif not self.is_in_mission_mode:
                self.state = mavlink.MISSION_STATE_NOT_STARTED
        super().update()

    def send_mission_current(self):
        extensions = (len(self.mission), self.state, 2 - self.is_in_mission_mode)
        self.mav.mission_current_send(self.current_index, *extensions * self.reports_state)

    def request_item(self):
        self.mav.mission_request_int_send(*self.client_ids, self.next_index)

    def handle_mission_count(self, message, sender):
        if self._download_index is not None or self.next_index:
            self._download_index = None  # The real download times out after some seconds.
            self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_ERROR)
        elif message.count > self.capacity:
            self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_NO_SPACE)
        else:
            if self.next_index is None:
                self.client_ids, self.incoming_count, self._staged = sender, message.count, []
            self.next_index = 0
            self.request_item()

    def handle_mission_item_int(self, item, sender):
        if self.next_index is None:
            is_last = item.seq + 1 == self.incoming_count == len(self._staged)
            result = mavlink.MAV_MISSION_ACCEPTED if is_last else mavlink.MAV_MISSION_ERROR
            self.mav.mission_ack_send(*sender, result)
        elif item.seq == self.next_index and sender == self.client_ids:
            self.receive_item(item, sender)

    def store_item(self, item):
        self._staged.append(item)

    def complete_transfer(self):
        self.mission, self._check_time = self._staged, time.monotonic() + FEASIBILITY_CHECK_S
        flagged = [item.seq for item in self.mission if item.current]
        self._select(flagged[-1] if flagged else min(self.current_index, len(self.mission) - 1))

    def _select(self, index):
        self.current_index = index
        if self.is_in_mission_mode and self.is_feasible:
            self.advance_to(index)

    def set_current_index(self, index, reset):
        if self.state == mavlink.MISSION_STATE_NO_MISSION or index >= len(self.mission):
            return False
        self.set_current_count += 1
        self._select(index)
        return True

    def handle_mission_ack(self, message, sender):
        self._download_index = None
        if message.type != mavlink.MAV_MISSION_ACCEPTED:
            self.next_index = None

    def handle_mission_request_list(self, message, sender):
        if self.next_index is None:
            self._download_index = 0
            self.mav.mission_count_send(*sender, len(self.mission))

    def handle_mission_request_int(self, message, sender):
        if self._download_index in (message.seq, message.seq + 1):
            self._download_index = message.seq + 1
            self.send_item(message.seq, sender)


class ArduCopter(Autopilot):
    """Overwrites its mission in place, keeps its index, and streams nothing by default."""

    firmware, capacity = mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA, 650
    completes_when_truncated = False
    """Whether it reaches its waypoint during an upload, and finds no item after it."""

    @property
    def gcs_heartbeat_count(self):
        """Each of these resets the timer of the ground station failsafe."""
        return sum(
            message.get_type() == "HEARTBEAT" and message.get_srcSystem() == GCS_SYSTEM_ID
            for message in self.received
        )

    def send_mission_current(self):
        state = self.state if self.is_in_mission_mode else mavlink.MISSION_STATE_NOT_STARTED
        total = len(self.mission) - 1  # Without the home item.
        self.mav.mission_current_send(self.current_index, total, state, self.is_in_mission_mode)

    def request_item(self):
        self.mav.mission_request_send(*self.client_ids, self.next_index)

    def handle_mission_count(self, message, sender):
        if self.next_index is not None and sender != self.client_ids:
            self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_DENIED)
        elif message.count > self.capacity:
            self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_NO_SPACE)
        else:
            del self.mission[message.count :]
            if self.completes_when_truncated and self.current_index >= message.count:
                self.state = mavlink.MISSION_STATE_COMPLETE
            self.client_ids, self.incoming_count, self.next_index = sender, message.count, 0
            self.request_item()

    def handle_mission_item_int(self, item, sender):
        if self.next_index is None:
            self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_ERROR)
        elif item.seq != self.next_index:
            self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_INVALID_SEQUENCE)
        else:
            self.receive_item(item, sender)

    def store_item(self, item):
        if item.seq:  # Item 0 is always the home position.
            self.mission[item.seq : item.seq + 1] = [item]

    def complete_transfer(self):
        pass

    def set_current_index(self, index, reset):
        if index >= len(self.mission):
            return False
        self.set_current_count += 1
        if self.state != mavlink.MISSION_STATE_ACTIVE:
            self.state = (
                mavlink.MISSION_STATE_ACTIVE if reset else mavlink.MISSION_STATE_NOT_STARTED
            )
        self.advance_to(max(index, 1))
        return True

    def handle_mission_request_list(self, message, sender):
        if self.next_index is None:
            self.mav.mission_count_send(*sender, len(self.mission))
        else:
            self.mav.mission_ack_send(*sender, mavlink.MAV_MISSION_DENIED)

    def handle_mission_request_int(self, message, sender):
        self.send_item(message.seq, sender)
