/* state.h - the registry's insides, for the files that implement it.
 *
 * A change holds `changing` throughout, commits, and then takes `view` just long enough to alter
 * memory. So readers need only `view`, and whoever holds `changing` may read without it.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "adapters/library.h"
#include "adapters/registry/registry.h"

/* One version of a name. */
struct edition {
    uint32_t number;
    struct version *version; /* held; a stand-in with no pages while it needs a rebase */
    bool other_base;         /* the cause of that, unless it is files that could not be read */
    bool restricted;
    struct sampling_defaults defaults;
    bool defaults_unread; /* schema 1 stored it, so it has none whatever its files say */
    char *source;
    int64_t added_ms;
    enum version_role role; /* as counted in its version */
};

struct adapter {
    char *name;
    struct adapter_state state;
    struct edition *editions; /* by number; never empty */
    size_t count, capacity;
    atomic_uint draws; /* requests that could have gone to the canary */
};

struct shared_list {
    struct adapter_list list; /* first, so that it stands for the whole */
    atomic_uint holds;
};

struct registry {
    struct library library;
    struct database *db;
    struct history *history;
    struct registry_limits limits;

    pthread_mutex_t keeping_files; /* held by gc, and by what gc must not disturb; taken first */
    pthread_mutex_t changing;
    uint64_t store_bytes; /* at least what the store takes, or 0 before it is measured */
    pthread_rwlock_t view;
    struct table adapters; /* by name */

    pthread_mutex_t sharing;    /* for `shared`; taken after `view` */
    struct shared_list *shared; /* NULL until someone asks, and after each change */
};

/* ---- registry.c */

struct adapter *registry_adapter(struct registry *registry, const char *name);
struct edition *adapter_edition(const struct adapter *adapter, uint32_t number);

/* Gives up the write lock on `view`. The shared list goes too, so it keeps nothing removed alive.
 */
void registry_end_write(struct registry *registry);

/* Puts a committed version in memory, with its name's state. */
void registry_insert(void *registry, const struct adapter_state *state,
                     const struct version_row *row);

void adapter_free(struct adapter *adapter);
void edition_free(struct edition *edition);

/* ---- resolve.c */

/* Each fills `err` and returns false. */
bool registry_fail_unknown(struct registry *registry, const char *name, const char *visible,
                           struct error *err);
bool adapter_fail_no_version(const struct adapter *adapter, const char *version, struct error *err);

bool edition_check_servable(const struct registry *registry, const struct adapter *adapter,
                            const struct edition *edition, struct error *err);

/* ---- change.c; call these holding `changing`. */

/* `adapter` is NULL for a name that does not exist. */
bool adapter_check_expected(const struct adapter *adapter, const char *name, uint32_t expected_live,
                            struct error *err);

void adapter_state_promote(struct adapter_state *state, uint32_t number);

/* Applies --keep-versions to one name, but not to the number `spared`, which may be 0. True if that
 * leaves files for registry_collect. */
bool registry_prune(struct registry *registry, struct adapter *adapter, uint32_t spared);

/* ---- roles.c; call these holding `changing`. */

/* After a change of the name's state, or of what an edition points to. */
void adapter_assign_roles(const struct registry *registry, struct adapter *adapter);

/* The same after one edition was added, and quick if that has no role. */
void adapter_assign_new_role(const struct registry *registry, struct adapter *adapter,
                             struct edition *edition);

void edition_set_role(struct edition *edition, enum version_role role);

/* Whether --default-adapter names it by its number or digest. */
bool edition_is_fixed_default(const struct registry *registry, const struct adapter *adapter,
                              const struct edition *edition);

/* ERR_CONFLICT if the default adapter needs that version, or with number 0 the name. */
bool adapter_check_not_default(const struct registry *registry, const struct adapter *adapter,
                               uint32_t number, struct error *err);

/* ---- upkeep.c; call these holding `changing`. */

/* Frees the files of contents that nothing names or holds, unless a check or a backup is running.
 */
void registry_collect(struct registry *registry);

/* Whether --store-size allows so many more bytes. Whoever adds them adds to `store_bytes`. */
bool registry_has_room(struct registry *registry, uint64_t size_bytes);

/* Whether the disk can spare an import's files, of which `unwritten_bytes` are yet to come. This
 * needs no lock. Without --store-size, what clients import may not make the store larger than what
 * it leaves free. */
bool registry_check_disk(struct registry *registry, uint64_t size_bytes, uint64_t unwritten_bytes,
                         bool on_demand, struct error *err);
