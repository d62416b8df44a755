#include "adapters/own_text.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/store/blobs.h"
#include "base/files/file.h"
#include "base/files/lfs.h"
#include "base/json/size.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "formats/peft/peft.h"
#include "model/config/config.h"
#include "text/chat/chat.h"
#include "text/tokenizer/tokenizer.h"

#define MAX_CHAT_FILE_BYTES (64 * MIB)
#define ADDED_TOKENS_FILE "added_tokens.json"

struct shared_tokenizer {
    struct digest digest;
    struct tokenizer *tokenizer;
    unsigned users;
};

/* Trainers save a tokenizer beside every checkpoint, and parsing one takes longer than the rest of
 * an import. */
struct known_tokenizer {
    struct digest key; /* of its files, or from key_of_content */
    struct digest identity;
    struct digest file_digest;
    struct digest digest;
    uint32_t count;
};

/* ---- Chat templates */

/* JSON with sorted keys, or text without a byte order mark and carriage returns. */
static bool append_canonical(const char *path, const char *name, struct buffer *out,
                             struct error *err)
{
    struct buffer file = {0};
    bool ok = file_read(path, MAX_CHAT_FILE_BYTES, &file, err) &&
              lfs_check_not_pointer(file.data, file.length, name, err);
    const char *text = buffer_text(&file);
    if (ok && text_ends_with(name, ".json")) {
        json_t *value =
            json_check_values(json_count_values(text, file.length), MAX_FILE_VALUES, name, err)
                ? json_parse(text, file.length, name, err)
                : NULL;
        char *sorted = json_dumps(value, JSON_COMPACT | JSON_SORT_KEYS | JSON_ENCODE_ANY);
        ok = value;
        buffer_append_text(out, sorted ? sorted : "");
        free(sorted);
        json_decref(value);
    } else if (ok) {
        for (size_t i = strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; i < file.length; i++)
            if (text[i] != '\r' || text[i + 1] != '\n')
                buffer_append_byte(out, text[i]);
    }
    buffer_free(&file);
    return ok;
}

static bool digest_chat(const char *folder, struct digest *out, struct error *err)
{
    struct buffer all = {0};
    bool ok = true;
    for (size_t i = 0; ok && chat_file_names[i]; i++) {
        const char *name = chat_file_names[i];
        char *path = path_join(folder, name);
        if (path_is_file(path)) {
            buffer_append(&all, name, strlen(name) + 1);
            ok = append_canonical(path, name, &all, err);
            buffer_append_byte(&all, '\0');
        }
        free(path);
    }
    *out = all.length ? digest_of(all.data, all.length) : (struct digest){0};
    buffer_free(&all);
    return ok;
}

/* ---- End tokens */

static void add_end_token(struct model_text *text, uint32_t token)
{
    for (uint32_t i = 0; i < text->end_token_count; i++)
        if (text->end_tokens[i] == token)
            return;
    if (text->end_token_count < MAX_END_TOKENS)
        text->end_tokens[text->end_token_count++] = token;
}

static bool read_end_tokens(const char *folder, uint32_t vocab, struct model_text *text,
                            struct error *err)
{
    struct end_tokens ends;
    if (!end_tokens_read(folder, vocab, &ends, err)) {
        err->field[0] = '\0'; /* A key of the file is no field of the caller's request. */
        return false;
    }
    text->end_token_count = 0;
    for (uint32_t i = 0; i < ends.count; i++)
        add_end_token(text, ends.ids[i]);
    return true;
}

static int by_token(const void *left, const void *right)
{
    const uint32_t *a = left, *b = right;
    return (*a > *b) - (*a < *b);
}

static bool digest_end_tokens(const char *folder, uint32_t vocab, struct digest *out,
                              struct error *err)
{
    struct model_text text = {0};
    if (!read_end_tokens(folder, vocab, &text, err))
        return false;
    qsort(text.end_tokens, text.end_token_count, sizeof *text.end_tokens, by_token);
    *out = text.end_token_count
               ? digest_of(text.end_tokens, text.end_token_count * sizeof *text.end_tokens)
               : (struct digest){0};
    return true;
}

/* ---- Checking */

bool own_text_digest_base(struct content_table *contents, struct error *err)
{
    const struct base_model *base = &contents->base;
    if (base->text.tokenizer)
        contents->base_text.tokenizer = *tokenizer_identity(base->text.tokenizer);
    return !base->folder || (digest_end_tokens(base->folder, base->config->shape.vocab,
                                               &contents->base_text.end_tokens, err) &&
                             digest_chat(base->folder, &contents->base_text.chat, err));
}

static struct digest digest_tokenizer_files(const struct file_list *files)
{
    struct hasher *hasher = hasher_new();
    for (const char *const *name = tokenizer_file_names; *name; name++)
        for (size_t i = 0; i < files->count; i++)
            if (strcmp(files->items[i].name, *name) == 0) {
                hasher_add(hasher, *name, strlen(*name) + 1);
                hasher_add(hasher, &files->items[i].blob, sizeof(struct digest));
            }
    return hasher_finish(hasher);
}

/* A version's digest for the tokenizer may leave out the tokens that other files add to
 * tokenizer.json. Its digest for the chat covers all those files but one. */
static bool key_of_content(const struct text_digests *own, const char *folder, struct digest *out,
                           struct error *err)
{
    struct buffer all = {0};
    buffer_append(&all, &own->tokenizer, sizeof own->tokenizer);
    buffer_append(&all, &own->chat, sizeof own->chat);
    char *path = path_join(folder, ADDED_TOKENS_FILE);
    bool ok = !path_is_file(path) || file_read(path, MAX_CHAT_FILE_BYTES, &all, err);
    *out = digest_of(all.data, all.length);
    free(path);
    buffer_free(&all);
    return ok;
}

/* This and the next need contents->loading_text. */
static const struct known_tokenizer *remember(struct content_table *contents,
                                              struct known_tokenizer entry)
{
    struct known_tokenizer *known =
        table_get(&contents->tokenizer_digests, &entry.key, sizeof entry.key);
    if (!known) {
        known = xmemdup(&entry, sizeof entry);
        table_put(&contents->tokenizer_digests, &known->key, sizeof known->key, known);
    }
    return known;
}

/* If it has to load the tokenizer, it leaves that in *loaded for the caller. */
static const struct known_tokenizer *identify(struct content_table *contents, const char *folder,
                                              struct digest key, struct tokenizer **loaded,
                                              struct error *err)
{
    const struct known_tokenizer *known = table_get(&contents->tokenizer_digests, &key, sizeof key);
    if (known || !tokenizer_load(folder, loaded, err))
        return known;
    return remember(contents,
                    (struct known_tokenizer){key, *tokenizer_identity(*loaded),
                                             *tokenizer_file_digest(*loaded),
                                             *tokenizer_digest(*loaded), tokenizer_count(*loaded)});
}

static struct digest digest_or_zeros(const struct tokenizer *tokenizer)
{
    return tokenizer ? *tokenizer_digest(tokenizer) : (struct digest){0};
}

static bool may_have_own_tokenizer(const struct text_digests *own)
{
    return digest_is_set(&own->tokenizer) || digest_is_set(&own->chat);
}

/* Sets the identity in `text`, whose other digests are set, and spares the first request a parse.
 */
static const struct known_tokenizer *identify_imported(struct content_table *contents,
                                                       const char *folder,
                                                       const struct file_list *files,
                                                       struct text_digests *text, struct error *err)
{
    struct tokenizer *loaded = NULL;
    pthread_mutex_lock(&contents->loading_text);
    const struct known_tokenizer *known =
        identify(contents, folder, digest_tokenizer_files(files), &loaded, err);
    if (known) {
        text->tokenizer = known->identity;
        struct text_digests own = own_text_beyond_base(contents, text);
        struct known_tokenizer entry = *known;
        if (key_of_content(&own, folder, &entry.key, err))
            remember(contents, entry);
        else
            known = NULL;
    }
    pthread_mutex_unlock(&contents->loading_text);
    tokenizer_free(loaded);
    return known;
}

static bool check_tokenizer(struct content_table *contents, const char *folder,
                            const struct file_list *files, struct binding *binding,
                            struct error *err)
{
    const struct tokenizer *base = contents->base.text.tokenizer;
    const struct known_tokenizer *known =
        identify_imported(contents, folder, files, &binding->row.text, err);
    if (!known)
        return false;
    binding->tokenizer_file = known->file_digest;
    struct text_digests own = own_text_beyond_base(contents, &binding->row.text);
    if (digest_equal(&known->digest, &binding->tokenizer) || !may_have_own_tokenizer(&own))
        return true;

    binding->tokenizer = known->digest;
    if (base)
        json_array_append_new(binding->warnings,
                              json_sprintf("its tokenizer differs from the base's (%u tokens "
                                           "against %u), and its requests will use its own",
                                           known->count, tokenizer_count(base)));
    if (known->count > binding->row.vocab)
        json_array_append_new(binding->warnings,
                              json_sprintf("its tokenizer has %u tokens but its embedding only "
                                           "%u rows; prompts with the others will be refused",
                                           known->count, binding->row.vocab));
    return true;
}

static bool check_chat(struct content_table *contents, const char *folder, json_t *warnings,
                       struct error *err)
{
    struct chat *chat = NULL;
    if (!chat_load(folder, contents->base.text.chat, &chat, err))
        return false;
    const struct chat *base = contents->base.text.chat;
    bool ok = !chat_has_blank_template(chat) || (base && chat_has_blank_template(base)) ||
              fail(err, ERR_INVALID,
                   "its chat template is empty: copy the template again, or delete "
                   "chat_template.jinja or the chat_template key to use the base's");
    struct error problem;
    if (chat_has_template(chat) && !chat_check(chat, &problem)) {
        error_prefix(&problem, "chat requests will be refused");
        json_array_append_new(warnings, json_text(problem.message));
    }
    chat_free(chat);
    return ok;
}

bool own_text_check(struct content_table *contents, const char *folder,
                    const struct file_list *files, struct binding *binding, struct error *err)
{
    struct text_digests *text = &binding->row.text;
    *text = (struct text_digests){0};
    binding->tokenizer = digest_or_zeros(contents->base.text.tokenizer);
    if (!digest_end_tokens(folder, binding->row.vocab, &text->end_tokens, err) ||
        !digest_chat(folder, &text->chat, err))
        return false;
    if (tokenizer_exists(folder)) {
        if (!check_tokenizer(contents, folder, files, binding, err))
            return false;
    } else if (binding->row.vocab > contents->base.config->shape.vocab) {
        json_array_append_new(binding->warnings,
                              json_string("it adds tokens but has no tokenizer, so they "
                                          "have no text; save the tokenizer beside it"));
    }
    struct text_digests own = own_text_beyond_base(contents, text);
    return !digest_is_set(&own.chat) || check_chat(contents, folder, binding->warnings, err);
}

void own_text_compare(struct binding *binding, struct content *live, uint32_t number)
{
    struct model_text text;
    struct error unused;
    if (!content_text(live, &text, &unused))
        return;
    struct digest before = digest_or_zeros(text.tokenizer);
    if (!digest_equal(&before, &binding->tokenizer))
        json_array_append_new(binding->warnings,
                              json_sprintf("its tokenizer differs from that of version %u, so the "
                                           "same prompt may give other tokens",
                                           number));
}

static struct digest unless_equal(const struct digest *digest, const struct digest *other)
{
    return digest_equal(digest, other) ? (struct digest){0} : *digest;
}

struct text_digests own_text_beyond_base(const struct content_table *contents,
                                         const struct text_digests *text)
{
    return (struct text_digests){
        unless_equal(&text->tokenizer, &contents->base_text.tokenizer),
        unless_equal(&text->chat, &contents->base_text.chat),
        unless_equal(&text->end_tokens, &contents->base_text.end_tokens),
    };
}

/* ---- Loading */

/* Uses the tokenizer with this digest that is in memory, or else takes *loaded or loads it. */
static bool share_tokenizer(struct content_internals *internals, const char *folder,
                            const struct digest *digest, struct tokenizer **loaded,
                            struct error *err)
{
    struct content_table *contents = internals->contents;
    pthread_mutex_lock(&contents->lock);
    struct shared_tokenizer *shared = table_get(&contents->tokenizers, digest, sizeof *digest);
    if (shared)
        shared->users++;
    pthread_mutex_unlock(&contents->lock);

    if (!shared) {
        if (!*loaded && !tokenizer_load(folder, loaded, err))
            return false;
        shared = xmalloc(sizeof *shared);
        *shared = (struct shared_tokenizer){*digest, *loaded, 1};
        *loaded = NULL;
        pthread_mutex_lock(&contents->lock);
        table_put(&contents->tokenizers, &shared->digest, sizeof *digest, shared);
        pthread_mutex_unlock(&contents->lock);
    }
    internals->tokenizer = shared;
    internals->text.tokenizer = shared->tokenizer;
    return true;
}

static bool choose_tokenizer(struct content_internals *internals, const char *folder,
                             struct error *err)
{
    if (!may_have_own_tokenizer(&internals->own) || !tokenizer_exists(folder))
        return true;
    struct digest key, base = digest_or_zeros(internals->contents->base.text.tokenizer);
    if (!key_of_content(&internals->own, folder, &key, err))
        return false;
    struct tokenizer *loaded = NULL;
    const struct known_tokenizer *known = identify(internals->contents, folder, key, &loaded, err);
    bool ok = known && (digest_equal(&known->digest, &base) ||
                        share_tokenizer(internals, folder, &known->digest, &loaded, err));
    tokenizer_free(loaded);
    return ok;
}

void model_text_add_chat_end(struct model_text *text)
{
    const char *spelling = text->chat ? chat_special_token(text->chat, "eos_token") : NULL;
    uint32_t id = 0;
    if (spelling && text->tokenizer &&
        tokenizer_find(text->tokenizer, spelling, strlen(spelling), &id))
        add_end_token(text, id);
}

static bool load_text(struct content_internals *internals, struct error *err)
{
    struct content_table *contents = internals->contents;
    const struct text_digests *own = &internals->own;
    char *view = blobs_view(contents->store, &internals->content.digest, VERIFY_TEXT, NULL, err);
    internals->text = contents->base.text;
    bool ok = view && choose_tokenizer(internals, view, err) &&
              (!digest_is_set(&own->end_tokens) ||
               read_end_tokens(view, internals->content.vocab, &internals->text, err)) &&
              (!digest_is_set(&own->chat) ||
               chat_load(view, contents->base.text.chat, &internals->chat, err));
    store_discard(view);
    if (!ok) {
        own_text_unload(internals);
        return fail_context(err, "%s", internals->content.label);
    }
    if (internals->chat)
        internals->text.chat = internals->chat;
    model_text_add_chat_end(&internals->text);
    internals->text_loaded = true;
    return true;
}

bool content_text(struct content *content, struct model_text *out, struct error *err)
{
    struct content_internals *internals = internals_of(content);
    struct content_table *contents = internals->contents;
    if (content->own_text && !internals->text_loaded) {
        pthread_mutex_lock(&contents->loading_text);
        bool ok = internals->text_loaded || load_text(internals, err);
        pthread_mutex_unlock(&contents->loading_text);
        if (!ok)
            return false;
    }
    *out = content->own_text ? internals->text : contents->base.text;
    return true;
}

void own_text_unload(struct content_internals *internals)
{
    struct content_table *contents = internals->contents;
    struct shared_tokenizer *shared = internals->tokenizer;
    chat_free(internals->chat);
    internals->chat = NULL;
    internals->tokenizer = NULL;
    if (!shared)
        return;

    pthread_mutex_lock(&contents->lock);
    bool last = --shared->users == 0;
    if (last)
        table_remove(&contents->tokenizers, &shared->digest, sizeof shared->digest);
    pthread_mutex_unlock(&contents->lock);
    if (last) {
        tokenizer_free(shared->tokenizer);
        free(shared);
    }
}
