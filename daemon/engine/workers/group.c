#include "engine/workers/group.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "adapters/host_cache/host_cache.h"
#include "base/os/clock.h"
#include "base/size.h"

#define STOP_GRACE_US 2000000
#define STOP_POLL_US 1000

void worker_group_init(struct worker_group *group, uint32_t count)
{
    *group = (struct worker_group){.count = count};
    for (uint32_t shard = 0; shard < count; shard++)
        group->shards[shard] = NO_WORKER_PROCESS;
}

void worker_group_name_culprit(const struct worker_group *group, struct error *err)
{
    if (group->count > 1)
        error_prefix(err, "shard %u", group->culprit);
}

/* A worker that fails says why and exits, and its exit may be noticed first, on either socket. */
static void read_last_word(int socket, struct error *err)
{
    struct worker_reply reply;
    ssize_t got = 0;
    while ((got = recv(socket, &reply, sizeof reply, MSG_DONTWAIT)) > 0 ||
           (got < 0 && errno == ECONNRESET))
        if (got == sizeof reply && reply.error.code != ERR_NONE)
            *err = reply.error;
}

static bool blame(struct worker_group *group, uint32_t shard, struct error *err)
{
    if (err->code == ERR_UNAVAILABLE) {
        read_last_word(group->shards[shard].step_socket, err);
        read_last_word(group->shards[shard].copy_socket, err);
    }
    group->culprit = shard;
    worker_group_name_culprit(group, err);
    return false;
}

static bool send_to(struct worker_group *group, uint32_t shard, int socket, const void *message,
                    size_t size_bytes, struct error *err)
{
    return protocol_send(socket, message, size_bytes, err) || blame(group, shard, err);
}

bool worker_group_start(struct worker_group *group, const struct engine_config *config,
                        struct worker_setup setup, int step_memory, struct error *err)
{
    worker_group_init(group, group->count);

    /* A new one each time: the last group may have died halfway through a barrier. */
    uint64_t exchange_bytes = group->count > 1 ? device_exchange_bytes(&setup.device) : 0;
    struct worker_memory memory = {step_memory, host_cache_fd(config->host_cache),
                                   memfd_create("lorad-exchange", MFD_CLOEXEC)};
    bool ok = (memory.exchange >= 0 && ftruncate(memory.exchange, (off_t)exchange_bytes) == 0) ||
              fail_errno(err, "create the memory shared among the workers");
    for (uint32_t shard = 0; ok && shard < group->count; shard++) {
        struct worker_process *process = &group->shards[shard];
        setup.device.shard = shard;
        if (group->count > 1)
            setup.device.ordinal = config->ordinals[shard];
        ok = worker_process_spawn(process, config->worker_path, memory, err) &&
             send_to(group, shard, process->step_socket, &setup, sizeof setup, err);
    }
    if (memory.exchange >= 0)
        close(memory.exchange);
    return ok;
}

/* ---- Messages */

bool worker_group_command(struct worker_group *group, enum worker_command command,
                          struct error *err)
{
    for (uint32_t shard = 0; shard < group->count; shard++)
        if (!send_to(group, shard, group->shards[shard].step_socket, &command, sizeof command, err))
            return false;
    return true;
}

bool worker_group_order(struct worker_group *group, const struct copy_order *each_shard,
                        struct error *err)
{
    for (uint32_t shard = 0; shard < group->count; shard++)
        if (!send_to(group, shard, group->shards[shard].copy_socket, &each_shard[shard],
                     sizeof *each_shard, err))
            return false;
    return true;
}

static bool receive_from(struct worker_group *group, uint32_t shard, int socket,
                         struct worker_reply *reply, struct error *err)
{
    if (!protocol_receive(socket, reply, sizeof *reply, err))
        return blame(group, shard, err);
    if (reply->error.code == ERR_NONE)
        return true;
    *err = reply->error;
    return blame(group, shard, err);
}

bool worker_group_receive_copy(struct worker_group *group, uint32_t shard,
                               struct worker_reply *reply, struct error *err)
{
    return receive_from(group, shard, group->shards[shard].copy_socket, reply, err);
}

bool worker_group_receive_step(struct worker_group *group, uint32_t shard, struct error *err)
{
    struct worker_reply own, *all = &group->reply;
    if (!receive_from(group, shard, group->shards[shard].step_socket, &own, err))
        return false;
    if (!group->replied)
        *all = own;
    group->replied |= 1U << shard;
    all->pool_pages = MIN(all->pool_pages, own.pool_pages);
    all->duration_us = MAX(all->duration_us, own.duration_us);
    all->exchange_us = MIN(all->exchange_us, own.exchange_us);
    return true;
}

bool worker_group_take_reply(struct worker_group *group, struct worker_reply *out)
{
    if (!all_shards(group, group->replied))
        return false;
    *out = group->reply;
    group->replied = 0;
    return true;
}

/* ---- The end */

void worker_group_kill(struct worker_group *group)
{
    for (uint32_t shard = 0; shard < group->count; shard++)
        worker_process_kill(&group->shards[shard]);
    group->replied = 0;
}

/* The culprit goes last, as a process tells only once how it ended. */
bool worker_group_reap(struct worker_group *group, struct worker_exit *out)
{
    for (uint32_t shard = 0; shard < group->count; shard++)
        if (shard != group->culprit && !worker_process_reap(&group->shards[shard], out))
            return false;
    return worker_process_reap(&group->shards[group->culprit], out);
}

void worker_group_stop(struct worker_group *group)
{
    for (uint32_t shard = 0; shard < group->count; shard++)
        worker_process_hang_up(&group->shards[shard]);
    int64_t kill_at_us = clock_now_us() + STOP_GRACE_US;
    struct worker_exit ending;
    while (!worker_group_reap(group, &ending)) {
        if (clock_now_us() >= kill_at_us)
            worker_group_kill(group);
        clock_sleep_us(STOP_POLL_US);
    }
}
