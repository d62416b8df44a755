/* Of the places where the last two tokens stood before, the one that agrees with the sequence's end
 * for longest is the likeliest to go on as it will, and a draft is as long as that agreement. So a
 * copied passage soon gets full drafts, and a chance match wastes two rows.
 */
#include "engine/scheduler/drafter.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "kernels/random.h"

#define SHORTEST_MATCH 2
#define LONGEST_MATCH 32
#define MOST_CANDIDATES 32
#define FEWEST_BUCKETS 1024

/* After this many misses in a row it rests, for twice as many tokens after each further one. */
#define FREE_MISSES 2
#define MOST_REST_DOUBLINGS 5

static uint32_t *bucket_of(const struct drafter *drafter, const uint32_t *tokens, uint32_t position)
{
    uint64_t hash = random_bits(tokens[position - 2], tokens[position - 1]);
    return &drafter->latest[hash & drafter->bucket_mask];
}

static void index_up_to(struct drafter *drafter, const uint32_t *tokens, uint32_t count)
{
    for (; drafter->indexed < count; drafter->indexed++) {
        uint32_t *bucket = bucket_of(drafter, tokens, drafter->indexed);
        drafter->earlier[drafter->indexed] = *bucket;
        *bucket = drafter->indexed;
    }
}

void drafter_init(struct drafter *drafter, const struct request *request, uint32_t most_tokens)
{
    uint32_t buckets = FEWEST_BUCKETS;
    while (buckets < request->prompt_count)
        buckets *= 2;
    *drafter = (struct drafter){
        .most_tokens = most_tokens,
        .latest = xcalloc(buckets, sizeof *drafter->latest),
        .earlier = xreallocarray(NULL, request->prompt_count + request->max_tokens,
                                 sizeof *drafter->earlier),
        .bucket_mask = buckets - 1,
        .indexed = SHORTEST_MATCH,
    };
    index_up_to(drafter, request->prompt, request->prompt_count);
}

void drafter_destroy(struct drafter *drafter)
{
    free(drafter->latest);
    free(drafter->earlier);
}

/* How many of the tokens before `position` equal those before `end`. */
static uint32_t match_length(const uint32_t *tokens, uint32_t position, uint32_t end)
{
    uint32_t length = 0;
    while (length < MIN(position, LONGEST_MATCH) &&
           tokens[position - 1 - length] == tokens[end - 1 - length])
        length++;
    return length;
}

uint32_t drafter_guess(struct drafter *drafter, uint32_t *tokens, uint32_t count, uint32_t room)
{
    if (drafter->most_tokens == 0 || count <= SHORTEST_MATCH)
        return 0;
    index_up_to(drafter, tokens, count);
    if (count < drafter->rest_until)
        return 0;

    uint32_t source = 0, longest = 0;
    uint32_t position = *bucket_of(drafter, tokens, count);
    for (int tried = 0; position && tried < MOST_CANDIDATES && longest < LONGEST_MATCH; tried++) {
        uint32_t length = match_length(tokens, position, count);
        if (length > longest) {
            longest = length;
            source = position;
        }
        position = drafter->earlier[position];
    }
    if (longest < SHORTEST_MATCH)
        return 0;

    /* The source may run on into the draft itself, which continues a cycle. */
    uint32_t drafted = MIN(MIN(longest, room), drafter->most_tokens);
    for (uint32_t i = 0; i < drafted; i++)
        tokens[count + i] = tokens[source + i];
    return drafted;
}

void drafter_learn(struct drafter *drafter, uint32_t accepted, uint32_t count)
{
    drafter->misses = accepted ? 0 : drafter->misses + 1;
    if (drafter->misses > FREE_MISSES)
        drafter->rest_until =
            count + (1U << MIN(drafter->misses - FREE_MISSES, MOST_REST_DOUBLINGS));
}
