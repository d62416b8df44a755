#include "engine/scheduler/sequence.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "engine/scheduler/memory/footprint.h"

static bool check_token(uint32_t token, uint32_t vocab, const char *field, struct error *err)
{
    return token < vocab ||
           fail_field(err, field, "%s holds token %u, but the vocabulary ends at %u", field, token,
                      vocab - 1);
}

static bool check_request(const struct request *request, const struct step_limits *limits,
                          struct error *err)
{
    if (request->prompt_count == 0)
        return fail_field(err, "prompt", "the prompt has no tokens");
    if ((uint64_t)request->prompt_count + request->max_tokens > limits->context)
        return fail_field(err, request->prompt_count < limits->context ? "max_tokens" : "prompt",
                          "This model's maximum context length is %u tokens. The prompt has %u and "
                          "%u more were asked for; shorten one of them",
                          limits->context, request->prompt_count, request->max_tokens);
    if (MAX(request->top_logprobs, request->prompt_top_logprobs) > MAX_TOP_LOGPROBS)
        return fail_field(err, "logprobs", "at most %d log-probabilities are reported for a token",
                          MAX_TOP_LOGPROBS);
    if (request->vocab > limits->vocab)
        return fail(err, ERR_TOO_LARGE, "a vocabulary of %u tokens is above the limit of %u",
                    request->vocab, limits->vocab);
    for (uint32_t i = 0; i < request->prompt_count; i++)
        if (!check_token(request->prompt[i], request->vocab, "prompt", err))
            return false;
    for (uint32_t i = 0; i < request->allowed_count; i++)
        if (!check_token(request->allowed_tokens[i], request->vocab, "allowed_token_ids", err))
            return false;
    for (uint32_t i = 0; i < request->bias_count; i++)
        if (!check_token(request->biases[i].token, request->vocab, "logit_bias", err))
            return false;
    return true;
}

static const uint32_t *copy_tokens(const uint32_t *tokens, uint32_t count)
{
    return count ? xmemdup(tokens, count * sizeof *tokens) : NULL;
}

static struct digest first_key(const struct request *request, const struct digest *mix_key)
{
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, mix_key, sizeof *mix_key);
    hasher_add(hasher, &request->salt, sizeof request->salt);
    hasher_add(hasher, request->tenant, strlen(request->tenant));
    return hasher_finish(hasher);
}

void sequence_compute_keys(struct sequence *sequence)
{
    holding_compute_keys(&sequence->holding, sequence->tokens, sequence->token_count);
}

/* The same tokens have other KV in a long sequence, so they get other keys. */
static void turn_long(struct sequence *sequence)
{
    struct holding *holding = &sequence->holding;
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, holding->keys, sizeof *holding->keys);
    holding->keys[0] = hasher_finish(hasher);
    holding->keyed_blocks = 0;
    sequence->is_long = true;
    sequence_compute_keys(sequence);
}

/* A chat template ends each message with one of the model's end tokens. */
static uint32_t first_message_tokens(const struct sequence *sequence)
{
    uint32_t count = 0;
    while (count < sequence->token_count && !sequence_stops_at(sequence, sequence->tokens[count]))
        count++;
    return count;
}

struct sequence *sequence_new(const struct request *request, const struct digest *mix_key,
                              const struct step_limits *limits, const struct cache_shape *shape,
                              struct error *err)
{
    if (!check_request(request, limits, err))
        return NULL;
    struct sequence *sequence = xcalloc(1, sizeof *sequence);
    uint32_t most_tokens = request->prompt_count + request->max_tokens;
    sequence->tokens = xreallocarray(NULL, most_tokens, sizeof *sequence->tokens);
    holding_init(&sequence->holding, shape, limits->rows, request->prompt_count, most_tokens);
    memcpy(sequence->tokens, request->prompt, request->prompt_count * sizeof *request->prompt);
    sequence->token_count = request->prompt_count;
    snprintf(sequence->id, sizeof sequence->id, "%s", request->id ? request->id : "");
    adjustments_init(&sequence->adjustments, request);
    if (request->pooling.values) {
        sequence->values = xcalloc(request->pooling.values, sizeof *sequence->values);
        sequence->scored = request->pooling.mean ? 0 : request->prompt_count - 1;
    }

    struct request *own = &sequence->request;
    *own = *request;
    own->id = sequence->id;
    own->label = request->label ? xstrdup(request->label) : NULL;
    own->tenant = xstrdup(request->tenant ? request->tenant : "");
    own->prompt = sequence->tokens;
    own->stop_tokens = copy_tokens(request->stop_tokens, request->stop_count);
    own->allowed_tokens = copy_tokens(request->allowed_tokens, request->allowed_count);
    own->biases = NULL;
    own->bias_count = 0;

    if (sequence->holding.marks[MARK_PROMPT])
        holding_mark_system_prompt(&sequence->holding, first_message_tokens(sequence));
    sequence->holding.keys[0] = first_key(own, mix_key);
    sequence->short_context = limits->short_context;
    if (sequence_has_turned_long(sequence))
        turn_long(sequence);
    sequence_compute_keys(sequence);
    return sequence;
}

void sequence_free(struct sequence *sequence)
{
    adjustments_destroy(&sequence->adjustments);
    drafter_destroy(&sequence->drafter);
    free((void *)sequence->request.label);
    free((void *)sequence->request.tenant);
    free((void *)sequence->request.stop_tokens);
    free((void *)sequence->request.allowed_tokens);
    free(sequence->values);
    free(sequence->tokens);
    holding_destroy(&sequence->holding);
    free(sequence);
}

uint64_t sequence_most_pages(const struct sequence *sequence)
{
    const struct holding *holding = &sequence->holding;
    return footprint_pages(&holding->shape, holding->step_rows, sequence_most_computed(sequence));
}

static uint32_t end_of_scores(const struct sequence *sequence)
{
    const struct request *request = &sequence->request;
    if (sequence->values)
        return request->prompt_count;
    return request->prompt_logprobs ? request->prompt_count - 1 : 0;
}

static bool owes_scores(const struct sequence *sequence)
{
    return sequence->scored < end_of_scores(sequence);
}

uint32_t sequence_rows_to_score(const struct sequence *sequence, uint32_t rows)
{
    uint32_t end = MIN(sequence->computed + rows, end_of_scores(sequence));
    return end > sequence->scored ? end - sequence->scored : 0;
}

bool sequence_pool(struct sequence *sequence, uint32_t rows)
{
    const struct request *request = &sequence->request;
    float divisor = request->pooling.mean ? (float)request->prompt_count : 1;
    bool finite = true;
    for (uint32_t i = 0; rows > 0 && i < request->pooling.values; i++) {
        sequence->values[i] += sequence->reading[i] / divisor;
        finite &= isfinite(sequence->values[i]) != 0;
    }
    sequence->scored += rows;
    return finite;
}

uint32_t sequence_choices(const struct sequence *sequence, uint32_t rows)
{
    uint32_t pending = sequence_pending(sequence);
    return rows >= pending && sequence->request.max_tokens > 0 ? rows - pending + 1 : 0;
}

void sequence_allow_drafts(struct sequence *sequence, uint32_t most_tokens)
{
    if (most_tokens > 0 && !request_is_masked(&sequence->request))
        drafter_init(&sequence->drafter, &sequence->request, most_tokens);
}

uint32_t sequence_draft(struct sequence *sequence, uint32_t room)
{
    uint32_t before_last = sequence->request.max_tokens - sequence_generated(sequence) - 1;
    uint32_t count = sequence->token_count;
    if (sequence->short_context && !sequence->is_long)
        room = MIN(room, sequence->short_context - count);
    uint32_t guessed =
        drafter_guess(&sequence->drafter, sequence->tokens, count, MIN(room, before_last));
    uint32_t length = 0;
    while (length < guessed && !sequence_stops_at(sequence, sequence->tokens[count + length]))
        length++;
    return length;
}

bool sequence_stops_at(const struct sequence *sequence, uint32_t token)
{
    for (uint32_t i = 0; i < sequence->request.stop_count; i++)
        if (sequence->request.stop_tokens[i] == token)
            return true;
    return false;
}

void sequence_append(struct sequence *sequence, uint32_t token)
{
    sequence->tokens[sequence->token_count++] = token;
    adjustments_count_output(&sequence->adjustments, token);
    if (sequence->request.constraint)
        sequence->request.constraint->accept(sequence->request.constraint, token);
}

/* ---- The cache */

/* A grammar's mask may come too late for the row that it is for. */
static bool may_run_a_row_again(const struct sequence *sequence)
{
    return sequence->request.constraint && sequence->request.constraint->may_be_late;
}

struct reach sequence_reach(const struct sequence *sequence)
{
    return (struct reach){
        .tokens = MAX(sequence->token_count, sequence->computed + sequence->rows),
        .tentative = may_run_a_row_again(sequence) || sequence->rows > sequence_pending(sequence),
    };
}

/* A row whose logits are still wanted has to be computed. */
static uint32_t skippable_tokens(const struct sequence *sequence)
{
    return owes_scores(sequence) ? sequence->scored : sequence->token_count - 1;
}

uint32_t sequence_pages_needed(const struct sequence *sequence, const struct prefix_cache *cache)
{
    return holding_pages_needed(&sequence->holding, cache, skippable_tokens(sequence),
                                sequence_reach(sequence));
}

void sequence_take_cached(struct sequence *sequence, struct prefix_cache *cache)
{
    sequence->computed =
        holding_resume(&sequence->holding, cache, sequence->computed, skippable_tokens(sequence));
}

void sequence_plan(struct sequence *sequence, struct prefix_cache *cache)
{
    uint32_t end = sequence->computed + sequence->rows;
    bool chooses = sequence_choices(sequence, sequence->rows) > 0;
    uint32_t certain = sequence->token_count - (chooses && may_run_a_row_again(sequence));
    holding_plan(&sequence->holding, cache,
                 (struct state_rows){sequence->computed, MIN(end, certain), end}, chooses);
}

void sequence_advance(struct sequence *sequence, struct prefix_cache *cache, uint32_t rows)
{
    uint32_t end = sequence->computed + rows;
    sequence_compute_keys(sequence);
    sequence->computed = holding_advance(&sequence->holding, cache, sequence->computed, end);
    sequence->replays =
        sequence->computed < end || (sequence->replays && end < sequence->token_count);
}

void sequence_release_pages(struct sequence *sequence, struct prefix_cache *cache)
{
    holding_release(&sequence->holding, cache, sequence->computed);
    sequence->computed = 0;
    sequence->replays = false;
    if (sequence_has_turned_long(sequence))
        turn_long(sequence);
}
