/* traffic.h - the latest finished requests, and each name's rate. Any thread may call in. */
#pragma once

#include "control/requests.h"

#define TRAFFIC_WINDOW_US 60000000

/* Over the requests that ended within the window, or as many of those as are kept. */
struct traffic_summary {
    uint32_t requests;
    uint32_t overloaded;   /* refused because a queue or a limit was full */
    uint32_t over_ceiling; /* refused because their adapter can never fit */
    char last_over_ceiling[STATUS_NAME_BYTES];
    uint32_t with_adapter;
    uint32_t loaded; /* of those, the ones that waited for a load */
    struct latency_status first_token;
};

struct traffic *traffic_new(void);
void traffic_free(struct traffic *traffic);

void traffic_note(struct traffic *traffic, const struct finished_request *request,
                  const struct selection *selection);

/* Requests a second, weighted to about the last ten. */
double traffic_rate(struct traffic *traffic, const char *name);

/* The rate of each row, in the list's order. The caller frees the array. */
double *traffic_rates(struct traffic *traffic, const struct adapter_list *list);

void traffic_forget(struct traffic *traffic, const char *name);

bool traffic_find(struct traffic *traffic, const char *id, struct finished_request *out);
struct traffic_summary traffic_summarize(struct traffic *traffic, int64_t window_us);
