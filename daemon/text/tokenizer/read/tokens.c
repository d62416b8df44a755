/* tokens.c - vocabularies and added tokens, in the JSON forms that several files share. */
#include <stdlib.h>

#include "base/memory.h"
#include "text/tokenizer/config.h"
#include "text/tokenizer/parts.h"

/* -1, which no token takes, for anything but an integer. */
static int64_t id_of(const json_t *value)
{
    int64_t id = 0;
    return json_as_integer(value, &id) ? id : -1;
}

bool read_vocabulary(struct tokenizer *tokenizer, const json_t *ids, struct error *err)
{
    if (json_object_size(ids) == 0)
        return fail(err, ERR_INVALID, "the vocabulary must be an object from tokens to ids");
    struct span spelling;
    json_t *id = NULL;
    json_object_keylen_foreach ((json_t *)ids, spelling.data, spelling.length, id) {
        struct token *token = vocabulary_add(&tokenizer->vocabulary, spelling, id_of(id), err);
        if (!token)
            return false;
        token->mergeable = true;
    }
    return true;
}

/* A token that matches normalized text is normalized itself, and decodes to what it matched. */
static bool add_normalized(struct tokenizer *tokenizer, struct added_token added, struct error *err)
{
    struct buffer pattern = {0};
    bool ok = steps_rewrite_token(&tokenizer->normalizer, added.pattern, &pattern, err);
    added.pattern = span_of_buffer(&pattern);
    added_set_add(&tokenizer->added_normalized, added);
    token_decode_as(tokenizer->vocabulary.tokens[added.id], added.pattern);
    buffer_free(&pattern);
    return ok;
}

bool read_added_token(struct tokenizer *tokenizer, const json_t *entry, int64_t id,
                      struct error *err)
{
    struct added_token added = {.pattern = span_of_json(json_object_get(entry, "content"))};
    if (added.pattern.length == 0)
        return fail(err, ERR_INVALID, "an added token has no content");
    struct token *token = vocabulary_add(&tokenizer->vocabulary, added.pattern, id, err);
    if (!token || !json_read_bool(entry, "special", &token->special, err))
        return false;
    added.id = token->id;
    added.serial = ++token->times_added;

    bool normalized = !token->special;
    if (!json_read_bool(entry, "normalized", &normalized, err) ||
        !json_read_bool(entry, "single_word", &added.single_word, err) ||
        !json_read_bool(entry, "lstrip", &added.strip_left, err) ||
        !json_read_bool(entry, "rstrip", &added.strip_right, err))
        return false;
    if (normalized)
        return add_normalized(tokenizer, added, err);
    added_set_add(&tokenizer->added, added);
    return true;
}

/* ---- The files beside tokenizer.model and vocab.json */

/* The entry for a token in `entries`, which maps each content to an added token's object. It is
 * made, and given the members of `value`, if it is not there yet. */
static json_t *entry_for(json_t *entries, const json_t *value)
{
    json_t *content = tokenizer_config_token(value);
    struct span key = span_of_json(content);
    if (key.length == 0)
        return NULL;
    json_t *entry = json_object_getn(entries, key.data, key.length);
    if (!entry) {
        entry =
            json_is_object(value) ? json_deep_copy(value) : json_pack("{sO}", "content", content);
        json_object_setn_new(entries, key.data, key.length, entry);
    }
    return entry;
}

static void collect_numbered(json_t *entries, const json_t *config, json_t *added_tokens)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (json_field(config, "added_tokens_decoder"), key, value) {
        char *end = NULL;
        long long id = strtoll(key, &end, 10);
        json_object_set_new(entry_for(entries, value), "id", json_integer(*end ? -1 : id));
    }
    json_object_foreach (added_tokens, key, value) {
        json_t *content = json_string(key);
        json_t *entry = entry_for(entries, content);
        if (!json_object_get(entry, "id"))
            json_object_set(entry, "id", value);
        json_decref(content);
    }
}

static void collect_special(json_t *entries, const json_t *config)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach ((json_t *)config, key, value) {
        if (tokenizer_config_is_token_key(key))
            json_object_set_new(entry_for(entries, value), "special", json_true());
    }
    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        size_t i = 0;
        json_array_foreach (json_field(config, lists[list]), i, value)
            json_object_set_new(entry_for(entries, value), "special", json_true());
    }
}

/* The numbered entries come first, so that one without an id can take the next that is free. */
static bool add_entries(struct tokenizer *tokenizer, json_t *entries, bool match_raw_text,
                        struct error *err)
{
    struct span content;
    json_t *entry = NULL;
    json_object_keylen_foreach (entries, content.data, content.length, entry) {
        const struct token *known = vocabulary_find(&tokenizer->vocabulary, content);
        int64_t id = known ? known->id : (int64_t)tokenizer->vocabulary.count;
        if (json_object_get(entry, "id"))
            id = id_of(json_object_get(entry, "id"));
        if (match_raw_text)
            json_object_set_new(entry, "normalized", json_false());
        if (!read_added_token(tokenizer, entry, id, err))
            return false;
    }
    return true;
}

static void add_named(const struct tokenizer *tokenizer, const json_t *name, uint32_t fallback,
                      struct token_list *list)
{
    struct span spelling = span_of_json(tokenizer_config_token(name));
    const struct token *token = vocabulary_find(&tokenizer->vocabulary, spelling);
    if (!token)
        token = vocabulary_at(&tokenizer->vocabulary, fallback);
    if (token)
        token_list_add(list, token->id);
}

bool read_sidecar(struct tokenizer *tokenizer, const char *folder, const json_t *config,
                  struct sidecar_defaults defaults, struct error *err)
{
    json_t *added_tokens = tokenizer_config_read_file(folder, "added_tokens.json", err);
    if (!added_tokens)
        return false;
    json_t *entries = json_object();
    collect_numbered(entries, config, added_tokens);
    collect_special(entries, config);

    bool add_bos = defaults.add_bos;
    bool add_eos = false;
    bool ok = add_entries(tokenizer, entries, defaults.match_raw_text, err) &&
              json_read_bool(config, "add_bos_token", &add_bos, err) &&
              json_read_bool(config, "add_eos_token", &add_eos, err);
    if (add_bos)
        add_named(tokenizer, json_field(config, "bos_token"), defaults.bos, &tokenizer->prefix);
    if (add_eos)
        add_named(tokenizer, json_field(config, "eos_token"), defaults.eos, &tokenizer->suffix);
    json_decref(entries);
    json_decref(added_tokens);
    return ok || fail_context(err, "the added tokens in %s", folder);
}
