#include "engine/scheduler/batch.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"

void batch_init(struct batch *batch, const struct step_limits *limits,
                const struct prefix_cache *cache)
{
    *batch = (struct batch){
        .cache = cache,
        .limits = *limits,
        .sequences = xcalloc(limits->sequences, sizeof *batch->sequences),
        .groups = xcalloc(limits->sequences, sizeof *batch->groups),
    };
}

void batch_destroy(struct batch *batch)
{
    free(batch->sequences);
    free(batch->groups);
}

void batch_clear(struct batch *batch)
{
    batch->used = (struct step_limits){0};
    batch->group_count = 0;
}

/* ---- Choosing rows */

static bool is_within(const struct step_limits *used, const struct step_limits *limits)
{
    return used->rows <= limits->rows && used->sequences <= limits->sequences &&
           used->terms <= limits->terms && used->outputs <= limits->outputs &&
           used->page_ids <= limits->page_ids && used->adjustments <= limits->adjustments &&
           used->bands <= limits->bands;
}

bool batch_can_ever_hold(const struct batch *batch, const struct sequence *sequence)
{
    const struct adjustments *adjustments = &sequence->adjustments;
    uint32_t most_adjustments = adjustments_most(adjustments, sequence->request.max_tokens);
    struct step_limits most = {
        .terms = sequence->mix->count,
        .page_ids = sequence->mix->pages +
                    holding_most_step_pages(&sequence->holding, sequence_most_computed(sequence)),
        .adjustments = MIN(most_adjustments, sequence->request.vocab),
        .bands = sequence->mix->bands,
    };
    return is_within(&most, &batch->limits);
}

static struct batch_group *find_group(const struct batch *batch, const struct mix *mix)
{
    uint32_t index = mix->batch_group;
    return index < batch->group_count && batch->groups[index].mix == mix ? &batch->groups[index]
                                                                         : NULL;
}

/* Adds (+1) or takes away (-1) what `rows` rows of the sequence use, beside `others` of its mix. */
static void account(struct step_limits *used, const struct sequence *sequence, uint32_t rows,
                    uint32_t others, int sign)
{
    if (rows == 0)
        return;
    const struct mix *mix = sequence->mix;
    uint32_t choices = sequence_choices(sequence, rows);
    uint32_t factor = (uint32_t)sign;
    used->rows += factor * rows;
    used->sequences += factor;
    used->outputs += factor * (sequence_rows_to_score(sequence, rows) + choices);
    used->page_ids += factor * holding_step_pages(&sequence->holding, sequence->computed, rows);
    for (uint32_t drafted = 0; drafted < choices; drafted++)
        used->adjustments += factor * adjustments_most(&sequence->adjustments, drafted);
    used->bands += factor * mix->bands * (band_count(others + rows) - band_count(others));
    if (others == 0) {
        used->terms += factor * mix->count;
        used->page_ids += factor * mix->pages;
    }
}

static struct step_limits used_with(const struct batch *batch, const struct sequence *sequence,
                                    uint32_t rows)
{
    const struct batch_group *group = find_group(batch, sequence->mix);
    uint32_t others = group ? group->rows - sequence->rows : 0;
    struct step_limits used = batch->used;
    account(&used, sequence, sequence->rows, others, -1);
    account(&used, sequence, rows, others, +1);
    return used;
}

/* Every use grows with the rows, so the most that fit can be found by halving. */
static uint32_t rows_that_fit(const struct batch *batch, const struct sequence *sequence,
                              uint32_t wanted)
{
    uint32_t fitting = sequence->rows;
    for (uint32_t most = wanted, rows = wanted; fitting < most;
         rows = fitting + (most - fitting + 1) / 2) {
        struct step_limits used = used_with(batch, sequence, rows);
        if (is_within(&used, &batch->limits))
            fitting = rows;
        else
            most = rows - 1;
    }
    return fitting;
}

static uint32_t raise_rows(struct batch *batch, struct sequence *sequence, uint32_t wanted)
{
    uint32_t rows = rows_that_fit(batch, sequence, wanted);
    if (rows == sequence->rows)
        return rows;
    struct step_limits used = used_with(batch, sequence, rows);
    struct batch_group *group = find_group(batch, sequence->mix);
    if (!group) {
        sequence->mix->batch_group = batch->group_count;
        group = &batch->groups[batch->group_count++];
        *group = (struct batch_group){.mix = sequence->mix};
    }
    if (sequence->rows == 0) {
        batch->sequences[batch->used.sequences] = sequence;
        sequence->next_in_group = group->first;
        group->first = sequence;
    }
    group->rows += rows - sequence->rows;
    sequence->rows = rows;
    batch->used = used;
    return rows;
}

uint32_t batch_offer(struct batch *batch, struct sequence *sequence, uint32_t rows)
{
    return raise_rows(batch, sequence, MIN(rows, sequence_pending(sequence)));
}

uint32_t batch_offer_draft(struct batch *batch, struct sequence *sequence, uint32_t drafted)
{
    return raise_rows(batch, sequence, sequence_pending(sequence) + drafted);
}

/* ---- Writing the step */

static uint32_t write_page_ids(const struct step *step, const uint32_t *pages, uint32_t count)
{
    uint32_t first = step->counts->page_ids;
    memcpy(step->page_ids + first, pages, count * sizeof *pages);
    step->counts->page_ids += count;
    return first;
}

static void write_segment(const struct step *step, const struct batch_group *group)
{
    struct step_counts *counts = step->counts;
    step->segments[counts->segments++] = (struct step_segment){
        .first_row = counts->rows,
        .rows = group->rows,
        .first_term = counts->terms,
        .terms = group->mix->count,
    };
    for (uint32_t i = 0; i < group->mix->count; i++) {
        const struct resident *resident = group->mix->residents[i];
        step->terms[counts->terms++] = (struct step_term){
            .first_page_id = write_page_ids(step, resident->pages, resident->facts.pages),
            .rank = resident->facts.rank,
            .features = resident->facts.features,
            .vocab = resident->facts.vocab,
            .weight = group->mix->weights[i],
        };
    }
}

static void write_scores(const struct step *step, const struct sequence *sequence)
{
    uint32_t end = sequence->scored + sequence_rows_to_score(sequence, sequence->rows);
    for (uint32_t position = sequence->scored; position < end; position++)
        step->outputs[step->counts->outputs++] = (struct step_output){
            .row = step->counts->rows + position - sequence->computed,
            .vocab = sequence->request.vocab,
            .target = sequence->values ? 0 : sequence->tokens[position + 1],
            .top_logprobs = sequence->request.prompt_top_logprobs,
            .top_p = 1,
            .typical_p = 1,
            .mask = NO_MASK,
            .logprobs_mode = sequence->request.sampling.logprobs_mode,
        };
}

/* Of the outputs that write_scores has just written. */
static void write_reading(const struct step *step, struct sequence *sequence)
{
    struct step_reading *reading = &step->readings[step->counts->readings++];
    *reading = (struct step_reading){
        .kind = sequence->request.pooling.kind,
        .first_output = sequence->first_output,
        .outputs = step->counts->outputs - sequence->first_output,
        .first_value = reading == step->readings ? 0 : reading[-1].first_value + reading[-1].values,
        .values = sequence->request.pooling.values,
    };
    sequence->reading = step->values + reading->first_value;
}

/* Of the token that follows the first `drafted` of the draft. */
static void write_choice(const struct step *step, const struct sequence *sequence, uint32_t drafted)
{
    struct step_counts *counts = step->counts;
    const struct request *request = &sequence->request;
    step->outputs[counts->outputs++] = (struct step_output){
        .row = counts->rows + sequence_pending(sequence) - 1 + drafted,
        .vocab = request->vocab,
        .target = NO_TOKEN,
        .top_logprobs = request->top_logprobs,
        .seed = request->sampling.seed,
        .position = sequence->token_count + drafted,
        .temperature = request->sampling.temperature,
        .min_p = request->sampling.min_p,
        .top_k = request->sampling.top_k,
        .top_p = request->sampling.top_p,
        .typical_p = request->sampling.typical_p,
        .first_adjustment = counts->adjustments,
        .mask = request_is_masked(request) ? counts->masks++ : NO_MASK,
        .logprobs_mode = request->sampling.logprobs_mode,
    };
    counts->adjustments += adjustments_most(&sequence->adjustments, drafted);
}

static void write_sequence(const struct step *step, const struct prefix_cache *cache,
                           struct sequence *sequence)
{
    struct step_counts *counts = step->counts;
    step->is_long[counts->sequences] = sequence->is_long;
    step->sequences[counts->sequences++] = (struct step_sequence){
        .first_row = counts->rows,
        .rows = sequence->rows,
        .position = sequence->computed,
    };
    holding_write(&sequence->holding, cache, step);
    memcpy(step->tokens + counts->rows, sequence->tokens + sequence->computed,
           sequence->rows * sizeof *step->tokens);
    sequence->first_output = counts->outputs;
    write_scores(step, sequence);
    if (sequence->values)
        write_reading(step, sequence);
    for (uint32_t drafted = 0; drafted < sequence_choices(sequence, sequence->rows); drafted++)
        write_choice(step, sequence, drafted);
    counts->rows += sequence->rows;
}

void batch_write_forward(const struct batch *batch, const struct step *step)
{
    *step->counts = (struct step_counts){0};
    for (uint32_t i = 0; i < batch->group_count; i++) {
        const struct batch_group *group = &batch->groups[i];
        if (group->mix->count > 0)
            write_segment(step, group);
        for (struct sequence *sequence = group->first; sequence; sequence = sequence->next_in_group)
            write_sequence(step, batch->cache, sequence);
    }
}

/* False when the grammar's mask is not ready in time for this step. */
static bool write_mask(const struct request *request, uint32_t *mask, uint32_t words)
{
    memset(mask, request->allowed_count ? 0 : 0xff, words * sizeof *mask);
    for (uint32_t i = 0; i < request->allowed_count; i++)
        mask[request->allowed_tokens[i] / 32] |= 1U << request->allowed_tokens[i] % 32;
    return !request->constraint || request->constraint->narrow(request->constraint, mask, words);
}

static void write_adjustments(const struct step *step, const struct sequence *sequence,
                              struct step_output *choices)
{
    for (uint32_t drafted = 0; drafted < sequence_choices(sequence, sequence->rows); drafted++) {
        bool too_early = sequence_generated(sequence) + drafted < sequence->request.min_tokens;
        choices[drafted].adjustments = adjustments_write(
            &sequence->adjustments, too_early, sequence->tokens + sequence->token_count, drafted,
            step->adjustments + choices[drafted].first_adjustment);
    }
}

void batch_write_sampling(const struct batch *batch, const struct step *step)
{
    uint32_t words = mask_words(&batch->limits);
    for (uint32_t i = 0; i < batch->used.sequences; i++) {
        struct sequence *sequence = batch->sequences[i];
        sequence->mask_late = false;
        if (!sequence_choices(sequence, sequence->rows))
            continue;
        uint32_t index = sequence->first_output + sequence_rows_to_score(sequence, sequence->rows);
        struct step_output *output = &step->outputs[index];
        write_adjustments(step, sequence, output);
        if (output->mask != NO_MASK)
            sequence->mask_late =
                !write_mask(&sequence->request, step->masks + (size_t)output->mask * words, words);
    }
}
