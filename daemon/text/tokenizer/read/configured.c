/* configured.c - the tokens that transformers adds to a tokenizer.json from the files beside
 * it.
 *
 * It hands them to the library in the order of their ids, and the library numbers those that are
 * new itself. One that tokenizer.json has too keeps its id and takes the flags given here.
 */
#include <stdlib.h>

#include "base/memory.h"
#include "text/tokenizer/config.h"
#include "text/tokenizer/parts.h"

/* In the order in which transformers adds them. */
static const char *const named_keys[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                         "pad_token", "cls_token", "mask_token"};

static bool is_named(const json_t *config, struct span content)
{
    for (size_t i = 0; i < COUNT_OF(named_keys); i++)
        if (span_compare(span_of_json(tokenizer_config_token(json_field(config, named_keys[i]))),
                         content) == 0)
            return true;
    return false;
}

static const json_t *extra_tokens(const json_t *config)
{
    const json_t *extra = json_field(config, "extra_special_tokens");
    return json_array_size(extra) > 0 ? extra : json_field(config, "additional_special_tokens");
}

/* An object with the spellings of the extra special tokens as its keys. */
static json_t *index_extra_tokens(const json_t *config)
{
    json_t *index = json_object();
    const json_t *extra = extra_tokens(config);
    for (size_t i = 0; i < json_array_size(extra); i++)
        json_object_set_new(index,
                            span_of_json(tokenizer_config_token(json_array_get(extra, i))).data,
                            json_true());
    return index;
}

/* Takes the entry. Once special, a token stays so. */
static bool add(struct tokenizer *tokenizer, json_t *entry, bool special, struct error *err)
{
    struct token *known =
        vocabulary_find(&tokenizer->vocabulary, span_of_json(json_field(entry, "content")));
    if (special || (known && known->special))
        json_object_set_new(entry, "special", json_true());
    if (known) {
        free(known->decoded_as);
        known->decoded_as = NULL;
    }
    bool ok = read_added_token(tokenizer, entry,
                               known ? known->id : (int64_t)tokenizer->vocabulary.count, err);
    json_decref(entry);
    return ok;
}

struct numbered {
    long long id;
    json_t *entry;
};

static int by_id(const void *first, const void *second)
{
    const struct numbered *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

/* From added_tokens_decoder, which maps ids to entries, or added_tokens.json, which maps spellings
 * to ids and yields to tokenizer.json. */
static bool add_numbered(struct tokenizer *tokenizer, const json_t *config, const json_t *map,
                         struct error *err)
{
    struct numbered *all = xcalloc(json_object_size(map) + 1, sizeof *all);
    size_t count = 0;
    json_t *extra = index_extra_tokens(config);
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach ((json_t *)map, key, value) {
        const struct token *known = vocabulary_find(&tokenizer->vocabulary, span_of(key));
        if (json_is_object(value)) {
            all[count++] = (struct numbered){strtoll(key, NULL, 10), json_copy(value)};
        } else if (json_is_integer(value) && !(known && known->times_added)) {
            tokenizer->uses_added_tokens_file = true;
            all[count++] = (struct numbered){
                json_integer_value(value),
                json_pack("{sssb}", "content", key, "special", json_field(extra, key) != NULL)};
        }
    }
    json_decref(extra);
    qsort(all, count, sizeof *all, by_id);
    bool ok = true;
    for (size_t i = 0; i < count; i++) {
        struct span content = span_of_json(json_field(all[i].entry, "content"));
        if (ok && content.length > 0)
            ok = add(tokenizer, all[i].entry, is_named(config, content), err);
        else
            json_decref(all[i].entry);
    }
    free(all);
    return ok;
}

/* `value` is a token's spelling or its entry. */
static bool add_special(struct tokenizer *tokenizer, const json_t *value, struct error *err)
{
    json_t *content = tokenizer_config_token(value);
    const struct token *known = vocabulary_find(&tokenizer->vocabulary, span_of_json(content));
    if (json_string_length(content) == 0 || (known && known->times_added))
        return true;
    return add(tokenizer,
               json_is_object(value) ? json_deep_copy(value)
                                     : json_pack("{sO}", "content", content),
               true, err);
}

static bool add_members(struct tokenizer *tokenizer, const json_t *object, struct error *err)
{
    const char *key = NULL;
    const json_t *value = NULL;
    json_object_foreach ((json_t *)object, key, value) {
        if (tokenizer_config_is_token_key(key) && !add_special(tokenizer, value, err))
            return false;
    }
    return true;
}

static bool add_specials(struct tokenizer *tokenizer, const json_t *config, struct error *err)
{
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(named_keys); i++)
        ok = add_special(tokenizer, json_field(config, named_keys[i]), err);
    ok = ok && add_members(tokenizer, config, err) &&
         add_members(tokenizer, json_field(config, "extra_special_tokens"), err);
    const json_t *extra = extra_tokens(config);
    for (size_t i = 0; ok && i < json_array_size(extra); i++)
        ok = add_special(tokenizer, json_array_get(extra, i), err);
    return ok;
}

/* Without added_tokens_decoder, tokenizer.json's own tokens are the list, and a named one among
 * them becomes special. */
static void mark_named(struct tokenizer *tokenizer, const json_t *config)
{
    for (size_t i = 0; i < COUNT_OF(named_keys); i++) {
        struct token *token = vocabulary_find(
            &tokenizer->vocabulary,
            span_of_json(tokenizer_config_token(json_field(config, named_keys[i]))));
        if (token && token->times_added)
            token->special = true;
    }
}

/* Makes the special tokens' entries in the added sets outdated, so that their spellings are encoded
 * like any other text. */
static void split_special_tokens(struct vocabulary *vocabulary)
{
    for (size_t id = 0; id < vocabulary->count; id++)
        if (vocabulary->tokens[id] && vocabulary->tokens[id]->special)
            vocabulary->tokens[id]->times_added++;
}

/* Beside added_tokens_decoder, transformers does not read special_tokens_map.json. */
static json_t *read_config(const char *folder, struct error *err)
{
    json_t *config = tokenizer_config_read_file(folder, "tokenizer_config.json", err);
    if (!config || json_field(config, "added_tokens_decoder"))
        return config;
    json_decref(config);
    return tokenizer_config_load(folder, err);
}

bool read_configured_tokens(struct tokenizer *tokenizer, const char *folder, struct error *err)
{
    json_t *config = read_config(folder, err);
    if (!config)
        return false;
    json_t *map = json_incref(json_field(config, "added_tokens_decoder"));
    if (!map) {
        map = tokenizer_config_read_file(folder, "added_tokens.json", err);
        mark_named(tokenizer, config);
    }
    bool ok =
        map &&
        ((add_numbered(tokenizer, config, map, err) && add_specials(tokenizer, config, err)) ||
         fail_context(err, "the added tokens in %s", folder));
    if (json_is_true(json_field(config, "split_special_tokens")))
        split_special_tokens(&tokenizer->vocabulary);
    added_set_drop_outdated(&tokenizer->added, &tokenizer->vocabulary);
    added_set_drop_outdated(&tokenizer->added_normalized, &tokenizer->vocabulary);
    json_decref(map);
    json_decref(config);
    return ok;
}
