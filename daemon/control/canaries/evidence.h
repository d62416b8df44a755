/* evidence.h - what a canary's requests have shown, and whether that condemns it. It has no clock,
 * lock or I/O.
 *
 * A symptom is something bad about one reply, such as an error. The guard's test rests on the draw
 * alone. If the versions are alike, a session that shows a symptom is the canary's with the chance
 * of its share, whatever the traffic is and however it drifts. So the guard bets on each such
 * session being the canary's, at odds that are against it. Its wealth is then a supermartingale,
 * and by Ville's inequality the chance that it ever reaches 1/p times the stake is at most p. That
 * is why the guard may look after every request, for ever.
 *
 * A session is bet on once for each symptom, because all its requests share one draw. A request
 * without a session is one by itself, and so is one for a version that can't be loaded.
 *
 * A few sessions can never win that bet. For them there is a plainer rule: the canary shows a
 * symptom in every request, for a long while in which the live version hardly does.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/json/json.h"
#include "control/requests.h"

/* Raise it when `struct evidence` changes. What was stored in another format is dropped. */
#define EVIDENCE_FORMAT 2

#define BET_COUNT 3
#define SEEN_BITS 8192
#define WATCHED_TENANTS 16
#define STREAK_SESSIONS 3

enum symptom {
    SYMPTOM_ERROR,
    SYMPTOM_CUT_OFF,
    SYMPTOM_LONG,
    SYMPTOM_SHORT,
    SYMPTOM_SLOW,
    SYMPTOM_COUNT,
};

/* Of some of the requests: how many of the latest had each symptom. */
struct recent {
    uint64_t requests;
    double shares[SYMPTOM_COUNT];
};

/* One version's side. The sums are over its replies, which are the requests that did not fail. */
struct arm {
    struct recent recent;
    uint64_t errors, cut_off;
    double output_tokens, first_token_us, total_us;
};

struct wager {
    double wealth[BET_COUNT];
    uint64_t rounds;
    uint32_t seen_count;
    uint8_t seen[SEEN_BITS / 8]; /* sessions that have been bet on, by their hash */
};

/* The canary's latest requests that all had a symptom, and the live version's since the first. */
struct streak {
    uint64_t requests, live_requests, live_cases;
    double share;                       /* the canary's */
    uint64_t sessions[STREAK_SESSIONS]; /* the first that differ */
    uint32_t session_count;
};

/* A zeroed struct is a trial's start. It is stored as it is, so it has no pointers. */
struct evidence {
    uint32_t format;
    struct arm live, canary;
    double log_tokens, log_generating_us; /* means over the live version's latest replies */
    struct wager wagers[SYMPTOM_COUNT];
    struct streak streaks[SYMPTOM_COUNT];
    struct tenant_side {
        uint64_t tenant;
        int64_t last_ms;
        struct recent recent; /* on the canary */
    } tenants[WATCHED_TENANTS];
};

void evidence_add(struct evidence *evidence, const struct draw *draw,
                  const struct observation *observation);

/* Why the canary is clearly worse, which the caller frees; or NULL. */
char *evidence_verdict(const struct evidence *evidence, int64_t now_ms);

/* {"version", "requests", "errors", "error_share", "mean_first_token_ms", "mean_duration_ms",
 *  "mean_output_tokens", "cut_off_share"}. A mean or a share of nothing is null. */
json_t *arm_json(const struct arm *arm, uint32_t version);
