/* parts.h - the inside of a grammar.
 *
 *   source.c   from what was asked for to rules
 *   calls.c    the same for tool calls
 *   cache.c    the life of grammars and token indexes
 *   masks.c    cursors, and the masks of states
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "base/os/jobs.h"
#include "base/table.h"
#include "text/grammar/grammar.h"
#include "text/grammar/token_index.h"

struct grammar {
    struct digest key;
    atomic_size_t holders;
    TAILQ_ENTRY(grammar) link; /* in the cache */
    struct jobs *jobs;
    struct shared_index *shared_index;
    const struct token_index *index;

    struct rules rules;
    const struct rule *root;
    bool allows_padding;

    pthread_mutex_t lock;
    struct atlas *atlas; /* the one that new cursors use */
};

bool source_compile(struct rules *rules, struct grammar_source source, const struct rule **out,
                    struct error *err);

bool compile_list(struct rules *rules, const json_t *list, const struct rule **out,
                  struct error *err);
bool compile_marked(struct rules *rules, const json_t *source, const struct rule **out,
                    struct error *err);

/* The states and masks found so far. Whoever uses one must hold its grammar too. */
struct atlas *atlas_new(const struct grammar *grammar);

/* NULL is allowed. */
void atlas_release(struct atlas *atlas);

/* The memory that it takes by now. */
size_t grammar_bytes(struct grammar *grammar);
