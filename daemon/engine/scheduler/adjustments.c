#include "engine/scheduler/adjustments.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct adjusted_token {
    uint32_t token;
    float bias;
    uint32_t outputs;   /* how often it was generated */
    uint32_t in_prompt; /* and how often it is there */
    bool stops;
};

static void insert(struct adjustments *adjustments, uint32_t at, struct adjusted_token entry)
{
    adjustments->tokens = array_reserve(adjustments->tokens, &adjustments->capacity,
                                        adjustments->count + 1, sizeof entry);
    memmove(&adjustments->tokens[at + 1], &adjustments->tokens[at],
            (adjustments->count++ - at) * sizeof entry);
    adjustments->tokens[at] = entry;
}

static void append(struct adjustments *adjustments, struct adjusted_token entry)
{
    insert(adjustments, adjustments->count, entry);
}

static int by_token(const void *a, const void *b)
{
    uint32_t left = ((const struct adjusted_token *)a)->token;
    uint32_t right = ((const struct adjusted_token *)b)->token;
    return (left > right) - (left < right);
}

static void sort_and_merge(struct adjustments *adjustments)
{
    if (adjustments->count == 0)
        return;
    struct adjusted_token *tokens = adjustments->tokens;
    qsort(tokens, adjustments->count, sizeof *tokens, by_token);
    uint32_t last = 0;
    for (uint32_t i = 1; i < adjustments->count; i++) {
        if (tokens[i].token != tokens[last].token) {
            tokens[++last] = tokens[i];
            continue;
        }
        tokens[last].bias += tokens[i].bias;
        tokens[last].in_prompt += tokens[i].in_prompt;
        tokens[last].stops |= tokens[i].stops;
    }
    adjustments->count = last + 1;
}

/* Whether each new output token can add an entry. */
static bool adjustments_grow(const struct adjustments *adjustments)
{
    const struct sampling *sampling = &adjustments->sampling;
    return sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 ||
           sampling->frequency_penalty != 0;
}

void adjustments_init(struct adjustments *adjustments, const struct request *request)
{
    *adjustments =
        (struct adjustments){.sampling = request->sampling, .length = request->prompt_count};
    for (uint32_t i = 0; i < request->bias_count; i++)
        append(adjustments, (struct adjusted_token){.token = request->biases[i].token,
                                                    .bias = request->biases[i].bias});
    if (request->sampling.repetition_penalty != 1 ||
        (request->sampling.penalties_count_prompt && adjustments_grow(adjustments)))
        for (uint32_t i = 0; i < request->prompt_count; i++)
            append(adjustments,
                   (struct adjusted_token){.token = request->prompt[i], .in_prompt = 1});
    if (request->min_tokens > 0)
        for (uint32_t i = 0; i < request->stop_count; i++)
            if (request->stop_tokens[i] < request->vocab)
                append(adjustments,
                       (struct adjusted_token){.token = request->stop_tokens[i], .stops = true});
    sort_and_merge(adjustments);
}

void adjustments_destroy(struct adjustments *adjustments)
{
    free(adjustments->tokens);
}

/* Where the token's entry is, or belongs. */
static uint32_t place_of(const struct adjustments *adjustments, uint32_t token)
{
    uint32_t low = 0;
    for (uint32_t high = adjustments->count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (adjustments->tokens[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(const struct adjustments *adjustments, uint32_t at, uint32_t token)
{
    return at < adjustments->count && adjustments->tokens[at].token == token;
}

void adjustments_count_output(struct adjustments *adjustments, uint32_t token)
{
    if (!adjustments_grow(adjustments))
        return;
    uint32_t at = place_of(adjustments, token);
    if (!is_at(adjustments, at, token))
        insert(adjustments, at, (struct adjusted_token){.token = token});
    adjustments->tokens[at].outputs++;
    adjustments->length++;
}

uint32_t adjustments_most(const struct adjustments *adjustments, uint32_t drafted)
{
    return adjustments->count + (adjustments_grow(adjustments) ? drafted : 0);
}

static struct step_adjustment adjustment_of(const struct sampling *sampling, uint32_t length,
                                            const struct adjusted_token *entry, bool ban_stops)
{
    float frequency = sampling->penalties_count_prompt
                          ? (float)(entry->in_prompt + entry->outputs) / (float)length
                          : (float)entry->outputs;
    float penalty = sampling->presence_penalty + sampling->frequency_penalty * frequency;
    return (struct step_adjustment){
        .token = entry->token,
        .bias = ban_stops && entry->stops ? -INFINITY : entry->bias,
        .repetition = entry->in_prompt || entry->outputs ? sampling->repetition_penalty : 1,
        .penalty = frequency > 0 ? penalty : 0,
    };
}

static uint32_t occurrences(const uint32_t *tokens, uint32_t count, uint32_t token)
{
    uint32_t found = 0;
    for (uint32_t i = 0; i < count; i++)
        found += tokens[i] == token;
    return found;
}

uint32_t adjustments_write(const struct adjustments *adjustments, bool ban_stops,
                           const uint32_t *draft, uint32_t drafted, struct step_adjustment *out)
{
    uint32_t count = adjustments->count, length = adjustments->length + drafted;
    for (uint32_t i = 0; i < count; i++)
        out[i] = adjustment_of(&adjustments->sampling, length, &adjustments->tokens[i], ban_stops);

    for (uint32_t i = 0; i < drafted && adjustments_grow(adjustments); i++) {
        if (occurrences(draft, i, draft[i]) > 0)
            continue;
        uint32_t at = place_of(adjustments, draft[i]);
        struct adjusted_token entry = {.token = draft[i]};
        if (is_at(adjustments, at, draft[i]))
            entry = adjustments->tokens[at];
        else
            at = count++;
        entry.outputs += occurrences(draft, drafted, draft[i]);
        out[at] = adjustment_of(&adjustments->sampling, length, &entry, ban_stops);
    }
    return count;
}
