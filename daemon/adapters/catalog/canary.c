#include "adapters/catalog/canary.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "db/canary_tables.h"
#include "kernels/random.h"

/* ---- Drawing */

uint64_t session_of(const char *id, size_t length)
{
    if (!length)
        return NO_SESSION;
    struct digest digest = digest_of(id, length);
    uint64_t session = 0;
    for (size_t i = 0; i < sizeof session; i++)
        session = session << 8 | digest.bytes[i];
    return session | 1;
}

/* Where a request stands among all, as a fraction of 2^32. Those below the share get the canary. */
static uint32_t place_of(struct adapter *adapter, uint64_t session)
{
    /* It depends on neither the share nor the daemon. The canary's name and number are mixed in so
     * that the same users don't try every canary. */
    if (session != NO_SESSION) {
        uint64_t salt = session_of(adapter->name, strlen(adapter->name)) + adapter->state.canary;
        return random_bits(session, salt) >> 32;
    }
    /* The guard's test needs draws that no rhythm in the traffic can follow. */
    if (adapter->state.canary_guarded)
        return arc4random();
    /* Multiples of the golden ratio spread evenly, so even a few requests split close to the share.
     */
    return ++adapter->draws * 0x9e3779b9u;
}

static const struct text_digests *text_of(const struct adapter *adapter, uint32_t number)
{
    return &internals_of(adapter_version(adapter, number)->content)->own;
}

uint32_t adapter_draw(struct adapter *adapter, uint64_t session, struct draw *out)
{
    const struct adapter_state *state = &adapter->state;
    if (!state->canary || !state->live)
        return state->live;
    *out = (struct draw){
        .since_ms = state->canary_since_ms,
        .session = session,
        .share = state->canary_share,
        .to_canary = place_of(adapter, session) / 0x1p32 < state->canary_share,
        .guarded = state->canary_guarded,
        .texts_differ = memcmp(text_of(adapter, state->live), text_of(adapter, state->canary),
                               sizeof(struct text_digests)) != 0,
    };
    snprintf(out->name, sizeof out->name, "%s", adapter->name);
    return out->to_canary ? state->canary : state->live;
}

/* ---- Trials and their ends */

bool catalog_trial(struct catalog *catalog, const char *name, struct trial *out)
{
    pthread_rwlock_rdlock(&catalog->view);
    const struct adapter *adapter = catalog_adapter(catalog, name);
    struct adapter_state state = adapter ? adapter->state : (struct adapter_state){0};
    pthread_rwlock_unlock(&catalog->view);
    *out = (struct trial){state.live, state.canary, state.canary_since_ms, state.canary_guarded,
                          state.guard_came_last};
    return state.canary;
}

uint32_t catalog_note_ended_canary(struct catalog *catalog, const char *name,
                                   const struct adapter_state *before,
                                   const struct adapter_state *after)
{
    uint32_t ended = before->canary;
    if (!ended || (after && after->canary == ended))
        return 0;
    char cause[64] = "it was removed";
    if (after && after->live == ended)
        snprintf(cause, sizeof cause, "it is live now");
    else if (after && after->canary)
        snprintf(cause, sizeof cause, "version %u takes its place", after->canary);
    else if (after)
        snprintf(cause, sizeof cause, "version %u has every request", after->live);
    history_name_event(catalog->history, EVENT_PROMOTE, name, "Ended the canary %s@%u: %s", name,
                       ended, cause);
    return ended;
}

static bool end_by_guard(struct catalog *catalog, struct adapter *adapter, const char *reason,
                         struct error *err)
{
    struct adapter_state state = adapter->state;
    uint32_t number = state.canary;
    if (!number)
        return fail(err, ERR_CONFLICT, "'%s' has no canary", adapter->name);
    adapter_state_end_canary(&state);
    state.guard_came_last = true;
    database_begin_write(catalog->db);
    db_put_adapter(catalog->db, adapter->name, &state);
    db_put_guard_verdict(catalog->db, adapter->name, number, reason);
    if (!database_finish(catalog->db, err))
        return false;
    catalog_adopt_state(catalog, adapter, &state);
    history_name_event(catalog->history, EVENT_PROMOTE, adapter->name,
                       "The guard ended the canary %s@%u: %s", adapter->name, number, reason);
    return true;
}

bool catalog_end_by_guard(struct catalog *catalog, const char *name, const char *reason,
                          struct error *err)
{
    struct adapter *adapter = catalog_begin_change(catalog, name, ANY_VERSION, err);
    return catalog_end_change(catalog, adapter && end_by_guard(catalog, adapter, reason, err));
}

bool catalog_check_not_ended(struct catalog *catalog, const char *name, uint32_t number,
                             struct error *err)
{
    database_begin_read(catalog->db);
    char *reason = db_guard_reason(catalog->db, name, number);
    bool ok = database_finish(catalog->db, err);
    if (ok && reason) {
        error_set(err, ERR_CONFLICT, "unless_ended", "the guard ended that canary: %s", reason);
        ok = false;
    }
    free(reason);
    return ok;
}

/* ---- Evidence */

bool catalog_save_evidence(struct catalog *catalog, const char *name, int64_t since_ms,
                           const void *bytes, size_t size_bytes, struct error *err)
{
    database_begin_write(catalog->db);
    db_put_evidence(catalog->db, name, since_ms, bytes, size_bytes);
    return database_finish(catalog->db, err);
}

bool catalog_each_evidence(struct catalog *catalog, evidence_visitor *visit, void *context,
                           struct error *err)
{
    database_begin_read(catalog->db);
    db_each_evidence(catalog->db, visit, context);
    return database_finish(catalog->db, err);
}
