/* cgroup.h - the limits that a container or a systemd unit sets on this process.
 *
 * Each is the least of its own cgroup's and those above it, under version 1 or 2, and UINT64_MAX or
 * nearly so without a limit.
 */
#pragma once

#include <stdint.h>

uint64_t cgroup_memory_bytes(void);
uint64_t cgroup_cores(void);

/* The limit less what is in use. Cached files count against a limit too, but they give way. */
uint64_t cgroup_free_memory_bytes(void);
