/* next_step.c - which rows of the running requests go into the next step. */
#include <assert.h>
#include <stdlib.h>

#include "base/size.h"
#include "engine/scheduler/admission.h"
#include "engine/scheduler/scheduler.h"
#include "engine/scheduler/shares.h"

static int by_rows_pending(const void *a, const void *b)
{
    const struct sequence *left = *(struct sequence *const *)a;
    const struct sequence *right = *(struct sequence *const *)b;
    if (sequence_pending(left) != sequence_pending(right))
        return sequence_pending(left) < sequence_pending(right) ? -1 : 1;
    return (left->ticket > right->ticket) - (left->ticket < right->ticket);
}

/* Another request may have computed more of the same prefix since this one was admitted. */
static void catch_up(struct scheduler *scheduler, struct sequence *sequence)
{
    uint32_t before = sequence->computed;
    sequence_take_cached(sequence, &scheduler->cache);
    if (sequence->recomputing)
        return;
    sequence->cached_tokens += sequence->computed - before;
    if (sequence->started)
        scheduler->totals.cached_tokens += sequence->computed - before;
}

/* Gives a prompt more rows for up to `effort`, and returns the effort they take. A row counts as
 * one or, where others wait for the step to end, as more the more context its attention reads. */
static uint32_t offer_effort(struct scheduler *scheduler, struct sequence *sequence,
                             uint32_t effort, bool has_company)
{
    uint32_t context = scheduler->config.row_context, before = sequence->rows;
    double each = has_company && context ? 1 + (double)sequence->computed / context : 1;
    uint32_t wanted = MAX(before + (uint32_t)(effort / each), 1);
    uint32_t added = batch_offer(&scheduler->batch, sequence, wanted) - before;
    return MIN((uint32_t)(added * each), effort);
}

/* How many of the busiest tenant's decodes get a row. Where decodes nearly fill the step, up to
 * half of them leave theirs to the prompt of a tenant that is below its share. */
static uint32_t decodes_allowed(const struct scheduler *scheduler, const struct tenant *busiest,
                                const struct sequence *prompt)
{
    uint32_t rows = scheduler->batch.limits.rows, own = tenant_running(busiest);
    uint32_t spare = rows - scheduler->running_count + 1;
    /* Twice its need, because choose_rows may give half of the rows to another prompt. */
    uint32_t wanted = MIN(2 * sequence_pending(prompt), rows / 2);
    return own - MIN(wanted - MIN(spare, wanted), own / 2);
}

static void finish_replays(struct batch *batch)
{
    for (uint32_t i = 0; i < batch->used.sequences; i++)
        if (batch->sequences[i]->replays)
            batch_offer(batch, batch->sequences[i], batch->limits.rows);
}

/* Decodes come first. Of the rows left, half go to the prompt whose turn it is, so that a long one
 * always moves, and the rest to the shortest, so that a short one is not stuck behind it. */
static void choose_rows(struct scheduler *scheduler)
{
    struct batch *batch = &scheduler->batch;
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        if (sequence->strikes >= SUSPECT_STRIKES) {
            batch_offer(batch, sequence, batch->limits.rows);
            return;
        }

    const struct tenant *busiest = shares_busiest(scheduler);
    struct sequence *behind = shares_first_prompt(scheduler, busiest), *lead = NULL;
    uint32_t decodes = behind ? decodes_allowed(scheduler, busiest, behind) : UINT32_MAX;
    size_t prefills = 0;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        if (sequence_is_decoding(sequence)) {
            if (sequence->tenant != busiest || decodes > 0)
                batch_offer(batch, sequence, 1);
            decodes -= sequence->tenant == busiest && decodes > 0;
            continue;
        }
        scheduler->prefills[prefills++] = sequence;
        if (!lead || sequence->turn < lead->turn)
            lead = sequence;
    }
    finish_replays(batch);
    if (!lead)
        return;
    bool has_company = scheduler->running_count > 1;
    uint32_t effort = batch->limits.rows - batch->used.rows;
    if (scheduler->config.prompt_rows && scheduler->running_count > prefills)
        effort = MIN(effort, scheduler->config.prompt_rows);
    effort -= offer_effort(scheduler, lead, divide_up(effort, 2), has_company);
    if (lead->rows == 0)
        return;
    if (behind && effort > 0)
        effort -= offer_effort(scheduler, behind, divide_up(effort, 2), has_company);
    qsort(scheduler->prefills, prefills, sizeof *scheduler->prefills, by_rows_pending);
    for (size_t i = 0; i < prefills && effort > 0; i++)
        effort -= offer_effort(scheduler, scheduler->prefills[i], effort, has_company);
}

/* Drafts take only rows that are nearly free: in a small step the time goes to reading the weights,
 * and in a large one to the rows. A suspect runs as plainly as it can. */
static void add_drafts(struct scheduler *scheduler)
{
    struct batch *batch = &scheduler->batch;
    uint32_t most_rows = scheduler->config.draft_rows;
    for (uint32_t i = 0; i < batch->used.sequences && batch->used.rows < most_rows; i++) {
        struct sequence *sequence = batch->sequences[i];
        if (!sequence_is_decoding(sequence) || sequence->rows < sequence_pending(sequence) ||
            sequence->strikes >= SUSPECT_STRIKES)
            continue;
        uint32_t room = admission_draft_room(scheduler, sequence);
        uint32_t drafted = sequence_draft(sequence, MIN(room, most_rows - batch->used.rows));
        batch_offer_draft(batch, sequence, drafted);
        admission_cover_draft(scheduler, sequence);
    }
}

static void start(struct scheduler *scheduler, struct sequence *sequence, int64_t now_us)
{
    sequence->started = true;
    sequence->started_us = now_us;
    TAILQ_REMOVE(&scheduler->unstarted, sequence, unstarted_link);
    queue_charge(&scheduler->queue, sequence);
    scheduler->totals.prompt_tokens += sequence->request.prompt_count;
    scheduler->totals.cached_tokens += sequence->cached_tokens;
}

static void count_step(struct scheduler *scheduler)
{
    const struct batch *batch = &scheduler->batch;
    struct engine_totals *totals = &scheduler->totals;
    totals->steps++;
    uint32_t adapters = 0;
    for (uint32_t group = 0; group < batch->group_count; group++) {
        const struct mix *mix = batch->groups[group].mix;
        for (uint32_t i = 0; i < mix->count; i++) {
            adapters += mix->residents[i]->counted_step != totals->steps;
            mix->residents[i]->counted_step = totals->steps;
        }
    }
    totals->max_step_tokens = MAX(totals->max_step_tokens, batch->used.rows);
    totals->max_step_sequences = MAX(totals->max_step_sequences, batch->used.sequences);
    totals->max_step_adapters = MAX(totals->max_step_adapters, adapters);
}

bool scheduler_next_step(struct scheduler *scheduler, int64_t now_us)
{
    struct batch *batch = &scheduler->batch;
    assert(batch->used.rows == 0);
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        if (!sequence_is_decoding(sequence))
            catch_up(scheduler, sequence);
    admission_grow(scheduler, now_us);
    scheduler_advance(scheduler, now_us);
    choose_rows(scheduler);
    if (batch->used.rows == 0)
        return false;
    add_drafts(scheduler);
    for (uint32_t i = 0; i < batch->used.sequences; i++) {
        sequence_plan(batch->sequences[i], &scheduler->cache);
        if (!batch->sequences[i]->started)
            start(scheduler, batch->sequences[i], now_us);
    }
    count_step(scheduler);
    return true;
}

void scheduler_work_ahead(struct scheduler *scheduler)
{
    const struct batch *batch = &scheduler->batch;
    for (uint32_t i = 0; i < batch->used.sequences; i++)
        sequence_compute_keys(batch->sequences[i]);
    admission_prefetch(scheduler);
}
