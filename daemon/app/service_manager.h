/* service_manager.h - tells systemd how lorad is doing, with the datagram of sd_notify(3). */
#pragma once

/* `state` is such as "READY=1". Does nothing without NOTIFY_SOCKET, and only logs a failure. */
void service_manager_notify(const char *state);
