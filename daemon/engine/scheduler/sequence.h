/* sequence.h - a live request: its tokens, and the cache's blocks for the first `computed`.
 *
 * The tokens are the truth. KV and state can be dropped between any steps and computed again.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "base/size.h"
#include "engine/request.h"
#include "engine/scheduler/adjustments.h"
#include "engine/scheduler/drafter.h"
#include "engine/scheduler/memory/holding.h"
#include "engine/scheduler/memory/residency.h"

struct sequence {
    /* Its place in the scheduler. What a walk of the queue reads comes first. */
    TAILQ_ENTRY(sequence) link; /* in the queue, or among the running */
    struct mix *mix;
    int64_t arrived_us;
    enum wait_cause cause;
    uint64_t walk;     /* the walk of the queue that found the cause */
    int64_t turn;      /* the queue's order; see queue.h */
    int64_t fair_turn; /* the same without its priority */
    struct tenant *tenant;
    TAILQ_ENTRY(sequence) tenant_link; /* in its tenant's line, while it waits */
    TAILQ_ENTRY(sequence) unstarted_link;
    bool has_preempted; /* since it last ran */
    bool load_failed;
    bool running;
    uint32_t passed;   /* by tenants below their share, while it was starved under the ceiling */
    uint64_t overtook; /* the ticket of the request, starved of KV pages, that it went before */
    const char *cancelled; /* the message it ends with once the step in flight is over */
    uint32_t strikes;      /* workers that died under it lately */
    uint32_t generated_at_strike;

    /* Its part in the step being planned or run; no rows when it has none. */
    uint32_t rows;
    uint32_t first_output;
    const float *reading; /* where the worker puts its values */
    struct sequence *next_in_group;
    bool mask_late; /* so the token chosen for it does not count */

    uint32_t *tokens; /* the prompt, then the output; past token_count, the step's draft */
    uint32_t token_count;
    uint32_t computed;
    uint32_t short_context; /* as in the step's limits */
    bool is_long;           /* its KV is made with longrope's second table */
    bool replays; /* a draft was accepted in part, and the state has to go over that part again */
    uint32_t scored; /* the first prompt row that may still owe a log-probability or values */
    float *values;   /* pooled so far; NULL for one that gives tokens */
    struct holding holding;
    struct adjustments adjustments;
    struct drafter drafter;

    bool started;     /* has had a row */
    bool recomputing; /* has lost KV since */
    int64_t started_us;
    int64_t first_token_us;
    int64_t load_us;
    uint32_t cached_tokens;
    uint32_t preemptions;

    uint64_t ticket;
    request_listener *listener;
    void *context;
    struct request request; /* pointing to the sequence's own copies, and without biases */
    char id[REQUEST_ID_BYTES];
};

TAILQ_HEAD(sequence_list, sequence);

/* Checks the request against the limits and copies it. Its vocabulary must be set. This hashes the
 * prompt and touches no shared state, so it belongs on the submitting thread. */
struct sequence *sequence_new(const struct request *request, const struct digest *mix_key,
                              const struct step_limits *limits, const struct cache_shape *shape,
                              struct error *err);
void sequence_free(struct sequence *sequence);

static inline uint32_t sequence_generated(const struct sequence *sequence)
{
    return sequence->token_count - sequence->request.prompt_count;
}

/* Its KV no longer suits its length, so it has to release its pages before its next row. */
static inline bool sequence_has_turned_long(const struct sequence *sequence)
{
    return sequence->short_context && !sequence->is_long &&
           sequence->token_count > sequence->short_context;
}

/* Rows to go before its next token. */
static inline uint32_t sequence_pending(const struct sequence *sequence)
{
    return sequence->token_count - sequence->computed;
}

static inline bool sequence_is_decoding(const struct sequence *sequence)
{
    return sequence->replays ||
           (sequence_generated(sequence) > 0 && sequence_pending(sequence) == 1);
}

/* Its last token is never computed. */
static inline uint32_t sequence_most_computed(const struct sequence *sequence)
{
    return sequence->request.prompt_count + MAX(sequence->request.max_tokens, 1) - 1;
}

/* The pages it needs at its longest. */
uint64_t sequence_most_pages(const struct sequence *sequence);

/* How many of its next `rows` rows owe a prompt log-probability or values to pool. They are
 * consecutive, starting at position `scored`. */
uint32_t sequence_rows_to_score(const struct sequence *sequence, uint32_t rows);

/* Takes in the step's reading of that many rows. False if the values are not finite. */
bool sequence_pool(struct sequence *sequence, uint32_t rows);

/* How many of its next `rows` rows end in the choice of a token: its newest token's, and each of a
 * draft after that. */
uint32_t sequence_choices(const struct sequence *sequence, uint32_t rows);

/* Lets it draft up to `most_tokens` a step, unless a mask limits its tokens. This indexes the
 * prompt, so it belongs on the submitting thread. */
void sequence_allow_drafts(struct sequence *sequence, uint32_t most_tokens);

/* Writes a draft of up to `room` tokens, none of which would end it, and returns its length. */
uint32_t sequence_draft(struct sequence *sequence, uint32_t room);

bool sequence_stops_at(const struct sequence *sequence, uint32_t token);
void sequence_append(struct sequence *sequence, uint32_t token);

/* ---- The cache. holding.h says what each does. */

/* Its tokens, and any draft that it has rows for. */
struct reach sequence_reach(const struct sequence *sequence);

void sequence_compute_keys(struct sequence *sequence);
uint32_t sequence_pages_needed(const struct sequence *sequence, const struct prefix_cache *cache);
void sequence_take_cached(struct sequence *sequence, struct prefix_cache *cache);

/* Once its rows in the step are settled. */
void sequence_plan(struct sequence *sequence, struct prefix_cache *cache);

/* For the rows of the step that counted. */
void sequence_advance(struct sequence *sequence, struct prefix_cache *cache, uint32_t rows);
void sequence_release_pages(struct sequence *sequence, struct prefix_cache *cache);
