/* cache.c - keeps the grammars that were used last, and a token index for each of their tokenizers.
 */
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/parts.h"
#include "text/tokenizer/parts.h"

#define MOST_GRAMMARS 1024
#define CACHE_BYTES (256 * MIB)
#define FEWEST_THREADS 2
#define MOST_THREADS 8

struct shared_index {
    struct digest tokenizer;
    struct token_index *index;
    size_t holders;
    struct grammar_cache *cache;
};

struct grammar_cache {
    struct jobs *jobs;
    pthread_mutex_t lock;
    TAILQ_HEAD(, grammar) grammars; /* the last used first */
    struct table by_key;

    pthread_mutex_t building; /* held while an index is made, so that it is made once */
    pthread_mutex_t index_lock;
    struct table indexes;
};

/* ---- Token indexes */

static struct shared_index *hold_known_index(struct grammar_cache *cache, const struct digest *key)
{
    pthread_mutex_lock(&cache->index_lock);
    struct shared_index *shared = table_get(&cache->indexes, key, sizeof *key);
    if (shared)
        shared->holders++;
    pthread_mutex_unlock(&cache->index_lock);
    return shared;
}

static struct shared_index *hold_index(struct grammar_cache *cache,
                                       const struct tokenizer *tokenizer)
{
    const struct digest *key = tokenizer_digest(tokenizer);
    pthread_mutex_lock(&cache->building);
    struct shared_index *shared = hold_known_index(cache, key);
    if (!shared) {
        shared = xmalloc(sizeof *shared);
        *shared = (struct shared_index){*key, token_index_new(tokenizer), 1, cache};
        pthread_mutex_lock(&cache->index_lock);
        table_put(&cache->indexes, &shared->tokenizer, sizeof *key, shared);
        pthread_mutex_unlock(&cache->index_lock);
    }
    pthread_mutex_unlock(&cache->building);
    return shared;
}

static void release_index(struct shared_index *shared)
{
    struct grammar_cache *cache = shared->cache;
    pthread_mutex_lock(&cache->index_lock);
    bool last = --shared->holders == 0;
    if (last)
        table_remove(&cache->indexes, &shared->tokenizer, sizeof shared->tokenizer);
    pthread_mutex_unlock(&cache->index_lock);
    if (!last)
        return;
    token_index_free(shared->index);
    free(shared);
}

/* ---- Grammars */

static void free_grammar(void *context)
{
    struct grammar *grammar = context;
    atlas_release(grammar->atlas);
    rules_free(&grammar->rules);
    if (grammar->shared_index)
        release_index(grammar->shared_index);
    pthread_mutex_destroy(&grammar->lock);
    free(grammar);
}

void grammar_release(struct grammar *grammar)
{
    /* A large one takes milliseconds to free, and this may be the event loop. */
    if (grammar && --grammar->holders == 0)
        jobs_add(grammar->jobs, free_grammar, grammar);
}

/* A SentencePiece model starts a text with "▁yes", not "yes", and decoding drops the space. That is
 * allowed unless the text could itself start with one. */
static void allow_padding(struct grammar *grammar)
{
    struct rules *rules = &grammar->rules;
    const struct rule *padded =
        rule_then(rules, rule_optional(rules, rule_text(rules, " ")), grammar->root);
    struct automaton *automaton = automaton_new(rules);
    const struct state *start = automaton_start(automaton, grammar->root);
    grammar->allows_padding = padded && !byte_set_has(&start->next_bytes, ' ');
    automaton_free(automaton);
    if (grammar->allows_padding)
        grammar->root = padded;
}

static struct grammar *compile(struct grammar_cache *cache, struct grammar_source source,
                               const struct tokenizer *tokenizer, bool pads, struct error *err)
{
    struct grammar *grammar = xcalloc(1, sizeof *grammar);
    grammar->holders = 1;
    grammar->jobs = cache->jobs;
    pthread_mutex_init(&grammar->lock, NULL);
    if (!source_compile(&grammar->rules, source, &grammar->root, err)) {
        free_grammar(grammar);
        return NULL;
    }
    grammar->shared_index = hold_index(cache, tokenizer);
    grammar->index = grammar->shared_index->index;
    if (pads)
        allow_padding(grammar);
    grammar->atlas = atlas_new(grammar);
    return grammar;
}

/* ---- The cache. These three need its lock. */

static void drop(struct grammar_cache *cache, struct grammar *grammar)
{
    TAILQ_REMOVE(&cache->grammars, grammar, link);
    table_remove(&cache->by_key, &grammar->key, sizeof grammar->key);
    grammar_release(grammar);
}

static void trim(struct grammar_cache *cache)
{
    size_t count = 0, size_bytes = 0;
    for (struct grammar *grammar = TAILQ_FIRST(&cache->grammars), *next; grammar; grammar = next) {
        next = TAILQ_NEXT(grammar, link);
        size_bytes += grammar_bytes(grammar);
        if (++count > MOST_GRAMMARS || size_bytes > CACHE_BYTES)
            drop(cache, grammar);
    }
}

/* Returns the cached grammar, which is `fresh` if there was none. That may be NULL. */
static struct grammar *find_or_add(struct grammar_cache *cache, const struct digest *key,
                                   struct grammar *fresh)
{
    trim(cache);
    struct grammar *grammar = table_get(&cache->by_key, key, sizeof *key);
    if (grammar) {
        TAILQ_REMOVE(&cache->grammars, grammar, link);
    } else if (fresh) {
        grammar = fresh;
        grammar->key = *key;
        grammar->holders++;
        table_put(&cache->by_key, &grammar->key, sizeof *key, grammar);
    } else {
        return NULL;
    }
    TAILQ_INSERT_HEAD(&cache->grammars, grammar, link);
    grammar->holders++;
    return grammar;
}

static struct grammar *share(struct grammar_cache *cache, const struct digest *key,
                             struct grammar *fresh)
{
    pthread_mutex_lock(&cache->lock);
    struct grammar *grammar = find_or_add(cache, key, fresh);
    pthread_mutex_unlock(&cache->lock);
    grammar_release(fresh);
    return grammar;
}

static bool make_key(struct grammar_source source, const struct tokenizer *tokenizer, bool pads,
                     struct digest *key, struct error *err)
{
    char *text = json_dumps(source.value, JSON_COMPACT | JSON_ENCODE_ANY);
    size_t length = text ? span_of(text).length : SIZE_MAX;
    if (length <= MAX_GRAMMAR_BYTES) {
        struct hasher *hasher = hasher_new();
        hasher_add(hasher, tokenizer_digest(tokenizer), sizeof *key);
        hasher_add(hasher, (uint8_t[]){source.kind, pads}, 2);
        const char *lead = source.lead ? source.lead : "";
        hasher_add(hasher, lead, span_of(lead).length + 1);
        hasher_add(hasher, text, length);
        *key = hasher_finish(hasher);
    }
    free(text);
    return length <= MAX_GRAMMAR_BYTES ||
           fail(err, ERR_INVALID, "it is larger than the limit of %s",
                size_text(MAX_GRAMMAR_BYTES).text);
}

struct grammar *grammar_get(struct grammar_cache *cache, struct grammar_source source,
                            const struct tokenizer *tokenizer, bool starts_text, struct error *err)
{
    bool pads = starts_text && tokenizer->decoding.strip != STRIP_NOTHING;
    struct digest key;
    if (!make_key(source, tokenizer, pads, &key, err))
        return NULL;
    struct grammar *grammar = share(cache, &key, NULL);
    if (grammar)
        return grammar;
    grammar = compile(cache, source, tokenizer, pads, err);
    return grammar ? share(cache, &key, grammar) : NULL;
}

struct grammar_cache *grammar_cache_new(void)
{
    struct grammar_cache *cache = xcalloc(1, sizeof *cache);
    unsigned cores = jobs_core_count();
    cache->jobs = jobs_start("grammar", MIN(MAX(cores, FEWEST_THREADS), MOST_THREADS));
    pthread_mutex_init(&cache->lock, NULL);
    pthread_mutex_init(&cache->building, NULL);
    pthread_mutex_init(&cache->index_lock, NULL);
    TAILQ_INIT(&cache->grammars);
    return cache;
}

void grammar_cache_free(struct grammar_cache *cache)
{
    if (!cache)
        return;
    for (struct grammar *grammar = TAILQ_FIRST(&cache->grammars), *next; grammar; grammar = next) {
        next = TAILQ_NEXT(grammar, link);
        grammar_release(grammar);
    }
    jobs_stop(cache->jobs);
    table_free(&cache->by_key);
    table_free(&cache->indexes);
    pthread_mutex_destroy(&cache->lock);
    pthread_mutex_destroy(&cache->building);
    pthread_mutex_destroy(&cache->index_lock);
    free(cache);
}
