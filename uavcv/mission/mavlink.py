"""A MAVLink connection to one vehicle's autopilot. No other module imports pymavlink."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

from uavcv.core.errors import UavcvError, UsageError, describe_error
from uavcv.mission.route import LonLat

os.environ.setdefault("MAVLINK20", "1")
from pymavlink import mavutil
from pymavlink.dialects.v20 import ardupilotmega

mavlink: Any = ardupilotmega
HEARTBEAT_TIMEOUT_S, RESPONSE_TIMEOUT_S, RETRY_INTERVAL_S = 10.0, 8.0, 0.3
DISCOVERY_S = 1.1
"""Longer than the heartbeat period, so that every vehicle on the link is seen before an upload."""
_DRAIN_TIMEOUT_S, _STREAM_INTERVAL_US, _STREAM_REQUEST_ATTEMPT = 0.5, 500_000, 3
# pymavlink would interpret any other string as a log to read or a program to run.
_CONNECTION_PATTERN = re.compile(r"(udp|udpin|udpout|tcp):[^:]+:\d+|(/dev/[\w/.:-]+|COM\d+)(,\d+)?")
_AUTOPILOTS = (mavlink.MAV_AUTOPILOT_PX4, mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA)
_PERIPHERAL_TYPES = (
    mavlink.MAV_TYPE_ANTENNA_TRACKER,
    mavlink.MAV_TYPE_GCS,
    mavlink.MAV_TYPE_ONBOARD_CONTROLLER,
    mavlink.MAV_TYPE_GIMBAL,
    mavlink.MAV_TYPE_CAMERA,
)
_ROTORCRAFT_TYPES = (
    mavlink.MAV_TYPE_QUADROTOR,
    mavlink.MAV_TYPE_COAXIAL,
    mavlink.MAV_TYPE_HELICOPTER,
    mavlink.MAV_TYPE_HEXAROTOR,
    mavlink.MAV_TYPE_OCTOROTOR,
    mavlink.MAV_TYPE_TRICOPTER,
    mavlink.MAV_TYPE_DODECAROTOR,
    mavlink.MAV_TYPE_DECAROTOR,
    43,  # MAV_TYPE_GENERIC_MULTIROTOR, which this dialect may lack.
)
type Message = Any


class LinkError(UavcvError):
    """A timeout or an I/O error, after which a retry may succeed."""


def get_enum_name(enum: str, value: int) -> str:
    return getattr(mavlink.enums[enum].get(value), "name", str(value))


def _is_armed(heartbeat: Message) -> bool:
    return bool(heartbeat.base_mode & mavlink.MAV_MODE_FLAG_SAFETY_ARMED)


class MavlinkConnection:
    """Connects as the vehicle's onboard computer: its system id, with component id 191.

    ArduPilot counts every heartbeat from system 255 as the ground station's, which would disable
    the ground station failsafe.
    """

    def __init__(self, connection: str, system_id: int | None = None) -> None:
        if not _CONNECTION_PATTERN.fullmatch(connection):
            raise UsageError(
                f"--upload {connection}: expected udpin:, udpout: or tcp:HOST:PORT,"
                " or /dev/NAME,BAUD"
            )
        self.name = connection
        self.target: tuple[int, int] | None = None
        """The autopilot's system and component ids."""
        self.on_message: Callable[[Message], None] = lambda message: None
        self._selected_system_id = system_id
        self._vehicle_system_ids = set[int]()
        self._next_heartbeat_time = 0.0
        try:
            with redirect_stdout(sys.stderr):
                # udpout must send before it can receive; 1 is the default id of a vehicle.
                self._port = mavutil.mavlink_connection(
                    connection,
                    source_system=system_id or 1,
                    source_component=mavlink.MAV_COMP_ID_ONBOARD_COMPUTER,
                    retries=1,
                )
        except OSError as error:
            raise UavcvError(f"{connection}: cannot be opened: {describe_error(error)}") from error
        heartbeat = next(
            filter(self._is_vehicle_heartbeat, self.receive_messages(HEARTBEAT_TIMEOUT_S)), None
        )
        if heartbeat is None:
            selection = f" with --system-id {system_id}" if system_id else ""
            raise UavcvError(
                f"{connection}: no heartbeat from a PX4 or ArduPilot autopilot{selection}"
                f" in {HEARTBEAT_TIMEOUT_S:g} s"
            )
        if heartbeat.type not in _ROTORCRAFT_TYPES:
            raise UavcvError(
                f"{connection}: the vehicle is a {get_enum_name('MAV_TYPE', heartbeat.type)};"
                " --upload requires a multirotor or a helicopter"
            )
        self.target = heartbeat.get_srcSystem(), heartbeat.get_srcComponent()
        self.is_ardupilot = heartbeat.autopilot == mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA
        self.is_armed = _is_armed(heartbeat)
        self._port.source_system = self._port.mav.srcSystem = self.target[0]
        self._next_heartbeat_time = 0.0
        self._discovery_end_time = time.monotonic() + DISCOVERY_S * (system_id is None)

    def close(self) -> None:
        self._port.close()

    def _is_vehicle_heartbeat(self, message: Message) -> bool:
        return (
            message.get_type() == "HEARTBEAT"
            and message.autopilot in _AUTOPILOTS
            and message.type not in _PERIPHERAL_TYPES
            and self._selected_system_id in (None, message.get_srcSystem())
        )

    def check_single_vehicle(self) -> None:
        for _ in self.receive_messages(self._discovery_end_time - time.monotonic()):
            pass
        if len(self._vehicle_system_ids) > 1:
            system_ids = ", ".join(map(str, sorted(self._vehicle_system_ids)))
            raise UavcvError(
                f"{self.name}: the link has vehicles with system ids {system_ids};"
                " select one with --system-id"
            )

    def send_message(self, message_name: str, *fields: float) -> None:
        """Send a message to the autopilot. `fields` are those after the two target ids."""
        getattr(self._port.mav, f"{message_name.lower()}_send")(*self.target or (), *fields)

    def send_command(self, command: int, param1: float, param2: float = 0) -> None:
        self.send_message("COMMAND_LONG", command, 0, param1, param2, 0, 0, 0, 0, 0)

    def _read_message(self, timeout_s: float) -> Message | None:
        """Return the next message if the autopilot broadcast it or addressed it to us."""
        if (now := time.monotonic()) >= self._next_heartbeat_time:
            self._next_heartbeat_time = now + 1
            self._port.mav.heartbeat_send(
                mavlink.MAV_TYPE_ONBOARD_CONTROLLER, mavlink.MAV_AUTOPILOT_INVALID, 0, 0, 0
            )
        try:
            with redirect_stdout(None):  # pymavlink prints when a TCP connection ends.
                message = self._port.recv_msg()
        except OSError as error:
            raise LinkError(f"{self.name}: {describe_error(error)}") from error
        if message is None:
            self._port.select(timeout_s)
            return None
        if self._is_vehicle_heartbeat(message):
            self._vehicle_system_ids.add(message.get_srcSystem())
        if self.target is None:
            return message
        if (
            (message.get_srcSystem(), message.get_srcComponent()) != self.target
            or getattr(message, "target_system", 0) not in (0, self.target[0])
            or getattr(message, "target_component", 0) not in (0, self._port.mav.srcComponent)
            or getattr(message, "mission_type", 0) != mavlink.MAV_MISSION_TYPE_MISSION
        ):
            return None
        if message.get_type() == "HEARTBEAT":
            self.is_armed = _is_armed(message)
        self.on_message(message)
        return message

    def receive_messages(self, duration_s: float) -> Iterator[Message]:
        deadline = time.monotonic() + duration_s
        while (remaining_s := deadline - time.monotonic()) > 0:
            if message := self._read_message(min(0.05, remaining_s)):
                yield message

    def drain_messages(self) -> None:
        """Process all buffered messages, so that the next one received is recent."""
        deadline = time.monotonic() + _DRAIN_TIMEOUT_S
        while (self._read_message(0) or self._port.select(0)) and time.monotonic() < deadline:
            pass

    def request_response(
        self, send: Callable[[], None], is_response: Callable[[Message], bool], subject: str
    ) -> Message:
        """Call `send` repeatedly until a response arrives. `subject` names it in the error."""
        deadline = time.monotonic() + RESPONSE_TIMEOUT_S
        while time.monotonic() < deadline:
            send()
            if response := next(filter(is_response, self.receive_messages(RETRY_INTERVAL_S)), None):
                return response
        raise LinkError(f"{self.name}: no {subject} from the autopilot in {RESPONSE_TIMEOUT_S:g} s")

    def request_message(
        self, message_name: str, is_valid: Callable[[Message], bool], subject: str
    ) -> Message:
        """Request one message; if that fails, request a stream. ArduCopter streams none by default.

        The single request comes first because it leaves the rate of an existing stream as it is.
        """
        message_id, attempt_count = getattr(mavlink, f"MAVLINK_MSG_ID_{message_name}"), 0

        def send_request() -> None:
            nonlocal attempt_count
            attempt_count += 1
            self.send_command(mavlink.MAV_CMD_REQUEST_MESSAGE, message_id)
            if attempt_count >= _STREAM_REQUEST_ATTEMPT:
                self.send_command(
                    mavlink.MAV_CMD_SET_MESSAGE_INTERVAL, message_id, _STREAM_INTERVAL_US
                )

        self.drain_messages()
        return self.request_response(
            send_request,
            lambda message: message.get_type() == message_name and is_valid(message),
            subject,
        )

    def request_position(self) -> LonLat:
        message = self.request_message(
            "GLOBAL_POSITION_INT", lambda message: bool(message.lat or message.lon), "position"
        )
        return message.lon / 1e7, message.lat / 1e7

    def request_home(self) -> LonLat:
        message = self.request_message(
            "HOME_POSITION",
            lambda message: bool(message.latitude or message.longitude),
            "home position",
        )
        return message.longitude / 1e7, message.latitude / 1e7
