/* state.h - the store's insides, for the files that implement it. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "adapters/store/store.h"

struct store {
    char *folder; /* absolute, so that links into it work from anywhere */
    int lock_fd;
    struct database *db;

    pthread_mutex_t measuring;
    int64_t next_measure_us;
    atomic_uint_least64_t stored_bytes;
};

/* space.c: on a full disk, deletes what is disposable until the catalog can be written. */
void store_make_catalog_room(void *store);
