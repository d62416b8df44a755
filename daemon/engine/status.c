#include "engine/status.h"

const char *wait_cause_name(enum wait_cause cause)
{
    static const char *const names[] = {
        [WAIT_NONE] = "nothing",
        [WAIT_DISK_TO_HOST] = "adapter load, disk to host",
        [WAIT_HOST_TO_DEVICE] = "adapter load, host to device",
        [WAIT_ADAPTER_CEILING] = "adapter ceiling",
        [WAIT_KV_PAGES] = "KV pages",
        [WAIT_STEP_ROOM] = "room in the step",
        [WAIT_KEY_LIMIT] = "the key's limit",
        [WAIT_WORKER_RESTART] = "worker restart",
    };
    return names[cause];
}

const char *request_state_name(enum request_state state)
{
    static const char *const names[] = {
        [REQUEST_WAITING] = "waiting",
        [REQUEST_PREFILL] = "prefill",
        [REQUEST_DECODE] = "decode",
    };
    return names[state];
}

const char *cache_group_name(enum cache_group group)
{
    static const char *const names[] = {
        [CACHE_FULL] = "full",
        [CACHE_WINDOW] = "window",
        [CACHE_STATE] = "state",
    };
    return names[group];
}
