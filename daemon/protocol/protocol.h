/* protocol.h - what lorad and a worker say to each other.
 *
 * lorad starts `lorad-cpu --serve` or `lorad-cuda --serve` with the descriptors below. Messages
 * are these structs, one to a packet on SOCK_SEQPACKET sockets; both programs come from one build.
 *
 *   step socket   worker_setup        -> worker_reply, once the pool exists
 *                 COMMAND_FORWARD        no reply
 *                 COMMAND_SAMPLE      -> worker_reply, once the step's results are written
 *   copy socket   copy_order          -> worker_reply, in order, once the pages are on the device
 *
 * Between the two commands lorad may still write the outputs' sampling settings, the adjustments
 * and the masks. A worker that replies with an error then exits. It also exits as soon as lorad's
 * end of the sockets closes, whatever it is doing, so it dies with lorad.
 *
 * The shards of a group share one step's memory, and each gets every command. Their copy orders
 * name the same pages of the pool, and each shard's own slice in the host cache.
 *
 * With `--list` in place of `--serve`, a worker prints its devices and exits:
 *   {"devices": [{"name": "NVIDIA H100 80GB HBM3", "memory_bytes": 85017493504}]}
 *   {"devices": [], "reason": "..."}
 */
#pragma once

#include <limits.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/digest.h"
#include "base/error.h"
#include "kernels/config.h"
#include "model/model.h"

enum worker_descriptor {
    WORKER_STEP_SOCKET = 3,
    WORKER_COPY_SOCKET,
    WORKER_STEP_MEMORY, /* a memfd of step_memory_bytes() */
    WORKER_HOST_CACHE,  /* a memfd of whole pages, whose size never changes */
    WORKER_EXCHANGE,    /* a memfd of device_exchange_bytes(); empty without other shards */
};

struct worker_setup {
    struct model_config model;
    struct device_config device;
    char folder[PATH_MAX];  /* the checkpoint */
    struct digest checksum; /* which it had when lorad started */
    bool replaces_worker;   /* then the checksum is verified */
    bool dummy_weights;     /* seeded weights in its place */
    uint32_t pool_pages;    /* as device_pool_new takes them */
    uint64_t budget_bytes;
    bool polls; /* both sides stay awake for the messages between two steps */
};

enum worker_command {
    COMMAND_FORWARD = 1,
    COMMAND_SAMPLE,
};

#define COPY_ORDER_RUNS 256

struct copy_order {
    uint64_t lock_bytes; /* how much of the host cache to page-lock while no order waits */
    uint32_t run_count;  /* may be 0 */
    struct page_run runs[COPY_ORDER_RUNS];
};

struct worker_reply {
    struct error error;  /* its code is ERR_NONE on success */
    uint32_t pool_pages; /* to the setup */
    int64_t duration_us; /* of the start, the step or the copy */
    int64_t exchange_us; /* the part of a step that went to sums with other shards, if known */
};

/* Whole messages, blocking. A closed socket is ERR_UNAVAILABLE and raises no signal. */
bool protocol_send(int socket, const void *message, size_t size_bytes, struct error *err);
bool protocol_receive(int socket, void *message, size_t size_bytes, struct error *err);

/* Both wait until a source is ready, which returns true, or clock_now_us reaches `until_us`. Waking
 * from a sleep takes up to 100 us in a virtual machine, so the second keeps its core instead. */
bool protocol_sleep(struct pollfd *sources, nfds_t count, int64_t until_us);
bool protocol_poll(struct pollfd *sources, nfds_t count, int64_t until_us);

/* For a worker: returns when a command has come, or is no longer worth staying awake for. */
void protocol_expect_command(const struct worker_setup *setup);
