/* rig.h - the real scheduler with a fake worker whose pages hold checkable tags.
 *
 * The fake model's every token depends on each KV slot, state and adapter page that the step points
 * it to, and its log-probability on the penalties too. The rig works out the same from the request
 * alone, and fails the test when they differ, when a step passes a limit, or when the ledger or the
 * leases are off.
 */
#pragma once

#include "engine/scheduler/orders.h"
#include "engine/scheduler/scheduler.h"

#define RIG_PAGE_TOKENS 4
#define RIG_VOCAB 64
#define RIG_CONTEXT 128
#define RIG_VERSIONS 12
#define RIG_STEP_US 10000
#define RIG_BASE (-1)

/* With this in its seed, a request mostly repeats five tokens in turn, so drafts often hold. */
#define RIG_CYCLING (1ULL << 40)

struct rig_version {
    struct content_facts facts;
    char name[8];
    int holds;
    uint32_t loads;
    uint32_t prefetches;
    struct resident *loading; /* while a load is under way */
    bool stalled;             /* rig_step does not finish its load */
    bool has_no_role;
};

/* A request as its client sees it. */
struct rig_call {
    struct constraint constraint; /* see rig_constrain */
    uint32_t masks_asked;
    uint32_t late_masks;
    uint64_t ticket;
    uint64_t model;
    uint64_t state; /* of the reference, after the tokens seen so far */
    uint64_t seed;
    uint32_t prompt[RIG_CONTEXT];
    uint32_t prompt_count;
    uint32_t scored;
    uint32_t generated;
    uint8_t times_output[RIG_VOCAB];
    bool ended;
    struct request_end end;
    struct error refusal;
};

struct rig_outcome {
    bool known;
    struct error err;
};

struct rig {
    struct scheduler scheduler;
    struct rig_version versions[RIG_VERSIONS];
    int64_t now_us;
    uint64_t last_ticket;
    uint64_t (*memory)[RIG_PAGE_TOKENS];
    void *step_memory;
    struct step step;
    uint32_t draft_tokens;
    uint64_t rows_run;
    uint64_t nan_seed; /* a request with this seed, unless 0, gets NO_TOKEN */
};

/* Roomy limits, full KV and a fraction of 0.5, for a test to change. A window has to be at least 2,
 * and its blocks 2 pages. */
struct scheduler_config rig_config(void);

/* Every version takes 4 pages, until a test changes its facts. */
struct rig *rig_new(struct scheduler_config config, uint32_t pool_pages);

/* Also checks that every version was released. */
void rig_free(struct rig *rig);

/* Prompts with equal `text` share their prefix. The prompt lives in the call. */
struct request rig_request(struct rig *rig, struct rig_call *call, int version, uint64_t text,
                           uint32_t prompt_count, uint32_t max_tokens);
void rig_add_term(struct rig *rig, struct request *request, int version, float weight);

/* Gives the request a grammar that allows everything, and whose mask is late one time in three. */
void rig_constrain(struct request *request, struct rig_call *call);
bool rig_submit(struct rig *rig, struct rig_call *call, struct request request);

/* The two above with a fresh text, for a request that must be taken. */
void rig_send(struct rig *rig, struct rig_call *call, int version, uint32_t prompt_count,
              uint32_t max_tokens);
void rig_cancel(struct rig *rig, const struct rig_call *call);
void rig_order(struct rig *rig, struct order order, int version, struct rig_outcome *outcome);

/* The parts of a step. The fake worker reads its pages only at the end. */
bool rig_begin_step(struct rig *rig);
void rig_end_step(struct rig *rig);
void rig_end_load(struct rig *rig, int version, bool succeeds);
void rig_kill_worker(struct rig *rig);

/* One tick of the clock: a step if there is work, and the end of each load that is not stalled. */
void rig_step(struct rig *rig);

/* Steps until the flag is set, which must happen. */
void rig_run_until(struct rig *rig, const bool *flag);

/* Gives the order and runs until its outcome, whose code it returns. */
enum error_code rig_command(struct rig *rig, enum engine_command_kind kind, int version);

bool rig_is_resident(const struct rig *rig, int version);
enum wait_cause rig_cause(const struct rig *rig, const struct rig_call *call);
void rig_check_books(const struct rig *rig);
