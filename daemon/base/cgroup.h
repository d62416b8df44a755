/* cgroup.h - the limits that a container or a systemd unit sets on this process. */
#pragma once

#include <stdint.h>

#define CGROUP_ROOT "/sys/fs/cgroup"

/* The least that `limit_in` says for the folder of this process's cgroup and of each above it. */
uint64_t cgroup_least(uint64_t (*limit_in)(const char *folder));

/* Both are UINT64_MAX without a limit. */
uint64_t cgroup_memory_bytes(void);
uint64_t cgroup_cores(void);
