/* routing.h - which replica a request goes to. A function of its arguments alone. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Better comes first. */
enum standing {
    STANDING_OPEN,    /* a request would start at once */
    STANDING_DOUBTED, /* it would too, but the last workers there died without finishing a step */
    STANDING_CROWDED, /* it would wait for a seat or for KV pages */
    STANDING_QUEUE_FULL, /* it would be refused, or push out another tenant's */
    STANDING_RESTARTING, /* it would wait for a worker */
    STANDING_OUT,        /* never chosen */
};

/* A replica as one request sees it. */
struct prospect {
    enum standing standing;
    uint32_t requests;   /* running and waiting */
    bool must_load;      /* one of the request's adapters is neither there nor on its way */
    uint32_t room_pages; /* under the adapter ceiling */
};

/* The best one's index, or `count` when all are out. */
uint32_t routing_choose(const struct prospect *prospects, uint32_t count);
