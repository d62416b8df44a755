/* pages.h - a case's KV and adapters, laid out in a host cache and scattered over a pool.
 *
 * Host page i goes to the pool page at step.page_ids[i]. Every byte that the case gives no value
 * is 0xff, which is NaN in every dtype.
 */
#pragma once

#include "kernels/kernels.h"
#include "tests/drivers/kernels/case.h"

struct host_pages {
    char *bytes;
    uint64_t size_bytes;
    uint32_t count;
    uint32_t pool_pages;
    uint32_t first_state; /* the page at which the recurrent states start */
};

/* Also completes the case's step and limits. */
struct host_pages pages_build(struct test_case *test);
void pages_free(struct host_pages *pages);

void pages_upload(const struct test_case *test, const struct host_pages *pages,
                  struct device *device);

/* Reads the keys and values of the step's rows as [row][side][kv_head][head_dim], and ends the
 * program if any other byte of the pages has changed. Without `values`, none may have. */
void pages_read_new_kv(const struct test_case *test, const struct host_pages *pages,
                       struct device *device, float *values);

/* The values of one recurrent state, in the order of the case's file. */
size_t pages_state_values(const struct test_case *test);

/* Reads all states, as the case's file has them. */
void pages_read_states(const struct test_case *test, const struct host_pages *pages,
                       struct device *device, float *values);
