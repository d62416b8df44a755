/* shards.cu - the shards of a sharded model, summed through NCCL.
 *
 * The library is loaded only when there are several shards, so one GPU needs no NCCL, and the few
 * parts of its ABI that are used are declared here, so building doesn't either.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <atomic>

#include "kernels/cuda/runtime/device.cuh"

struct nccl_id {
    char bytes[128];
};

enum {
    NCCL_SUM = 0,
    NCCL_F16 = 6,
    NCCL_BF16 = 9
};

static struct {
    int (*make_id)(nccl_id *id);
    int (*join)(struct communicator **group, int shards, nccl_id id, int shard);
    int (*all_reduce)(const void *from, void *to, size_t count, int dtype, int operation,
                      struct communicator *group, cudaStream_t stream);
    const char *(*error_text)(int status);
} nccl;

/* The memory that the shards share. It starts as zeros. */
struct meeting {
    std::atomic<uint32_t> arrived;
    std::atomic<bool> has_id;
    nccl_id id;
    cudaUUID_t cards[MAX_SHARDS];
    struct card kinds[MAX_SHARDS]; /* what decides the kernels and graphs that a step runs */
};

static bool check(int status, const char *what)
{
    return status == 0 ||
           report_failure("%s: %s; NCCL_DEBUG=WARN shows more", what, nccl.error_text(status));
}

static bool load_nccl()
{
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    auto find = [&](auto &function, const char *name) {
        function =
            reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
        return function != nullptr;
    };
    return (library && find(nccl.make_id, "ncclGetUniqueId") &&
            find(nccl.join, "ncclCommInitRank") && find(nccl.all_reduce, "ncclAllReduce") &&
            find(nccl.error_text, "ncclGetErrorString")) ||
           report_failure("several shards need NCCL; install libnccl2 (%s)", dlerror());
}

/* If a shard never comes, lorad ends the others. */
template <typename Condition> static void wait_until(Condition holds)
{
    while (!holds())
        usleep(1000);
}

/* Shards that chose differently would sum different numbers of rows, or route a row differently. */
static bool check_alike(const meeting &shared, uint32_t shards)
{
    const struct card *kinds = shared.kinds;
    for (uint32_t i = 1; i < shards; i++)
        if (kinds[i].multiprocessors != kinds[0].multiprocessors ||
            kinds[i].is_hopper != kinds[0].is_hopper)
            return report_failure("shards 0 and %u are on different kinds of GPU, with %u and %u "
                                  "multiprocessors; name alike ones with --device",
                                  i, kinds[0].multiprocessors, kinds[i].multiprocessors);
    return true;
}

/* NCCL refuses two shards on one card, unless it takes them for two machines. */
static void allow_shared_cards(const meeting &shared, const device_config &config)
{
    for (uint32_t i = 0; i < config.shards; i++)
        for (uint32_t j = 0; j < i; j++)
            if (memcmp(&shared.cards[i], &shared.cards[j], sizeof *shared.cards) == 0) {
                char host[32];
                snprintf(host, sizeof host, "lorad-shard-%u", config.shard);
                setenv("NCCL_HOSTID", host, 1);
            }
}

bool device_join(struct device *device, void *exchange)
{
    const device_config &config = device->config;
    auto &shared = *static_cast<meeting *>(exchange);
    cudaDeviceProp card;
    if (!load_nccl() || !CHECK(cudaGetDeviceProperties(&card, config.ordinal)))
        return false;
    shared.cards[config.shard] = card.uuid;
    shared.kinds[config.shard] = device->card;
    shared.arrived++;
    wait_until([&] { return shared.arrived == config.shards; });
    if (!check_alike(shared, config.shards))
        return false;

    /* All shards are on this machine, and NCCL must take its memory before the pool does. */
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_RUNTIME_CONNECT", "0", 0);
    allow_shared_cards(shared, config);
    if (config.shard == 0)
        shared.has_id = check(nccl.make_id(&shared.id), "starting NCCL");
    wait_until([&] { return shared.has_id || has_failed(); });
    if (has_failed() || !check(nccl.join(&device->group, config.shards, shared.id, config.shard),
                               "joining the shards"))
        return false;
    for (uint64_t rows : {1U, config.limits.rows})
        sum_shards(whole_pass(device, {}), device->space.normed, rows * config.shape.hidden);
    return CHECK(cudaStreamSynchronize(device->stream)) && !has_failed();
}

void sum_shards(const struct pass &pass, void *values, uint64_t count)
{
    const struct device *device = pass.device;
    int dtype = device->config.weight_dtype == DTYPE_BF16 ? NCCL_BF16 : NCCL_F16;
    check(nccl.all_reduce(values, values, count, dtype, NCCL_SUM, device->group, device->stream),
          "summing the shards");
}

/* Timing a sum inside a graph would hold up the kernels around it. */
int64_t device_exchange_us(const struct device *)
{
    return 0;
}
