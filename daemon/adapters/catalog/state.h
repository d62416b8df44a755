/* state.h - the catalog's insides, for the files that implement it.
 *
 * A change holds `changing` throughout, commits, and then takes `view` just long enough to alter
 * memory. So readers need only `view`, and whoever holds `changing` may read without it.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "adapters/catalog/catalog.h"
#include "adapters/content_table.h"

/* One version of a name. */
struct version {
    uint32_t number;
    struct content *content; /* held; a stand-in with no pages while it needs a rebase */
    bool other_base;         /* the cause of that, unless it is files that could not be read */
    bool restricted;
    struct sampling_defaults defaults;
    bool defaults_unread; /* schema 1 stored it, so it has none whatever its files say */
    char *source;
    int64_t added_ms;
    enum content_role role; /* as counted in its content */
};

struct adapter {
    char *name;
    struct adapter_state state;
    struct version *versions; /* by number; never empty */
    size_t count, capacity;
    atomic_uint draws; /* requests that could have gone to the canary */
};

struct shared_list {
    struct adapter_list list; /* first, so that it stands for the whole */
    atomic_uint holds;
};

struct catalog {
    struct content_table contents;
    struct database *db;
    struct history *history;
    struct catalog_limits limits;

    pthread_mutex_t keeping_files; /* held by gc, and by what gc must not disturb; taken first */
    pthread_mutex_t changing;
    uint64_t store_bytes; /* at least what the store takes, or 0 before it is measured */
    json_t *retention;    /* its rules; read and replaced under `changing` */
    pthread_rwlock_t view;
    struct table adapters; /* by name */

    pthread_mutex_t sharing;    /* for `shared`; taken after `view` */
    struct shared_list *shared; /* NULL until someone asks, and after each change */
};

/* The files below call only those above them. */

/* ---- names.c */

struct adapter *catalog_adapter(struct catalog *catalog, const char *name);
struct version *adapter_version(const struct adapter *adapter, uint32_t number);

/* The same, with an error where there is none. */
struct version *adapter_require_version(const struct adapter *adapter, uint32_t number,
                                        struct error *err);

/* Each fills `err` and returns false. */
bool catalog_fail_unknown(struct catalog *catalog, const char *name, const char *visible,
                          struct error *err);
bool adapter_fail_no_version(const struct adapter *adapter, const char *which, struct error *err);

bool version_check_servable(const struct catalog *catalog, const struct adapter *adapter,
                            const struct version *version, struct error *err);

/* `adapter` is NULL for a name that does not exist. */
bool adapter_check_expected(const struct adapter *adapter, const char *name, uint32_t expected_live,
                            struct error *err);

/* ---- roles.c; call these holding `changing`. */

/* After a change of the name's state, or of a version's content. */
void adapter_assign_roles(const struct catalog *catalog, struct adapter *adapter);

/* The same after one version was added, and quick if that has no role. */
void adapter_assign_new_role(const struct catalog *catalog, struct adapter *adapter,
                             struct version *version);

void version_set_role(struct version *version, enum content_role role);

/* Whether --default-adapter names it by its number or digest. */
bool version_is_fixed_default(const struct catalog *catalog, const struct adapter *adapter,
                              const struct version *version);

/* ERR_CONFLICT if the default adapter needs that version, or with number 0 the name. */
bool adapter_check_not_default(const struct catalog *catalog, const struct adapter *adapter,
                               uint32_t number, struct error *err);

/* ---- change.c */

/* Takes `changing`, whatever it returns. The second gives it back, and returns `ok`. */
struct adapter *catalog_begin_change(struct catalog *catalog, const char *name,
                                     uint32_t expected_live, struct error *err);
bool catalog_end_change(struct catalog *catalog, bool ok);

/* Gives up the write lock on `view`, and drops the shared list, which is now out of date. */
void catalog_end_write(struct catalog *catalog);

/* Writes a name's new state to the database, and then to memory. */
bool catalog_commit_state(struct catalog *catalog, struct adapter *adapter,
                          const struct adapter_state *state, struct error *err);

/* The second half of that, for a caller that commits more with it. */
void catalog_adopt_state(struct catalog *catalog, struct adapter *adapter,
                         const struct adapter_state *state);

void adapter_state_promote(struct adapter_state *state, uint32_t number);
void adapter_state_end_canary(struct adapter_state *state);

/* Puts a committed version in memory, with its name's state. */
void catalog_insert(void *catalog, const struct adapter_state *state,
                    const struct version_row *row);

void adapter_free(struct adapter *adapter);
void version_free(struct version *version);

/* ---- canary.c */

/* The number that serves a request for the bare name. It fills `out` if there is a canary. */
uint32_t adapter_draw(struct adapter *adapter, uint64_t session, struct draw *out);

/* Call it after every change that may end a canary, with NULL for `after` if that was removed. If
 * one has ended, it records an event and returns its number. Otherwise it returns 0. */
uint32_t catalog_note_ended_canary(struct catalog *catalog, const char *name,
                                   const struct adapter_state *before,
                                   const struct adapter_state *after);

/* ---- upkeep.c; call these holding `changing`. */

/* Frees the files of contents that nothing names or holds, unless a check or a backup is running.
 */
void catalog_collect(struct catalog *catalog);

/* Whether --store-size allows so many more bytes. Whoever adds them adds to `store_bytes`. */
bool catalog_has_room(struct catalog *catalog, uint64_t size_bytes);

/* Whether the disk can spare an import's files, of which `unwritten_bytes` are yet to come. This
 * needs no lock. Without --store-size, what clients import may not make the store larger than what
 * it leaves free. */
bool catalog_check_disk(struct catalog *catalog, uint64_t size_bytes, uint64_t unwritten_bytes,
                        bool on_demand, struct error *err);

/* ---- remove.c; call these holding `changing`. */

/* A new array of the numbers that pruning under these rules would remove. */
json_t *adapter_surplus(struct catalog *catalog, const struct adapter *adapter,
                        const json_t *rules);

/* Applies its rule or --keep-versions to one name, but not to the number `spared`, which may be 0.
 * True if that leaves files for catalog_collect. */
bool catalog_prune(struct catalog *catalog, struct adapter *adapter, uint32_t spared);

/* ---- retention.c */

/* While the catalog opens, before anything is pruned. */
bool catalog_load_retention(struct catalog *catalog, struct error *err);
