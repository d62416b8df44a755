#include "api/dialects/responses/stored.h"

#include <stdio.h>
#include <string.h>

#include "api/dialects/responses/request.h"
#include "api/dialects/translation.h"
#include "api/http/errors.h"
#include "base/os/clock.h"
#include "base/text/cstring.h"

static bool get_text(struct response_store *store, const struct caller *caller, const char *id,
                     enum stored_text which, struct buffer *out)
{
    return response_store_get(store, &caller->key.secret_digest, id, which, out, clock_now_us());
}

/* ---- Routes */

/* OpenAI has routes below a response, such as input_items, which lorad lacks. */
static void refuse_missing(struct exchange *exchange, const char *id)
{
    struct error err;
    error_set(&err, ERR_NOT_FOUND, "", "there is no stored response '%.80s' for this key", id);
    if (strchr(id, '/'))
        error_set(&err, ERR_NOT_FOUND, "", "there is no route %s", exchange->path);
    http_refuse(exchange, &err);
}

void stored_response_fetch(struct response_store *store, struct exchange *exchange)
{
    const char *id = text_after(exchange->path, RESPONSE_PATH);
    struct buffer body = {0}, settings = {0};
    struct error err;
    if (exchange->query && strstr(exchange->query, "stream=true")) {
        error_set(&err, ERR_UNSUPPORTED, "stream", "a stored response can't be streamed again");
        http_refuse(exchange, &err);
    } else if (get_text(store, &exchange->caller, id, STORED_RESPONSE, &body) &&
               get_text(store, &exchange->caller, id, STORED_SETTINGS, &settings)) {
        body.data[body.length - 1] = ','; /* The two objects become one. */
        buffer_append(&body, settings.data + 1, settings.length - 1);
        exchange_reply(exchange, 200, "application/json", &body);
    } else {
        refuse_missing(exchange, id);
    }
    buffer_free(&body);
    buffer_free(&settings);
}

void stored_response_delete(struct response_store *store, struct exchange *exchange)
{
    const char *id = text_after(exchange->path, RESPONSE_PATH);
    if (response_store_delete(store, &exchange->caller.key.secret_digest, id, clock_now_us()))
        exchange_reply_json(
            exchange, 200,
            json_pack("{s:s, s:s, s:b}", "id", id, "object", "response", "deleted", true));
    else
        refuse_missing(exchange, id);
}

/* ---- References to items */

struct resolver {
    struct response_store *store;
    const struct caller *caller;
    size_t read_bytes; /* A few bytes of a request can name megabytes, so they are limited. */

    /* The last response that was read, since its items usually follow each other. */
    char id[64];
    json_t *response; /* or NULL */
    size_t response_bytes;
};

static bool is_reference(const json_t *item)
{
    const json_t *type = json_field(item, "type");
    return type ? translation_is(type, "item_reference")
                : json_field(item, "id") && !json_field(item, "role");
}

/* An item's id has its response's token after the underscore. NULL if that is not stored. */
static const json_t *response_of(struct resolver *resolver, const char *item_id, struct error *err)
{
    const char *underscore = strchr(item_id, '_');
    char id[sizeof resolver->id];
    snprintf(id, sizeof id, "resp%.*s", 1 + RESPONSE_TOKEN_DIGITS, underscore ? underscore : "");
    if (strcmp(id, resolver->id) != 0) {
        struct buffer text = {0};
        json_decref(resolver->response);
        resolver->response = get_text(resolver->store, resolver->caller, id, STORED_RESPONSE, &text)
                                 ? json_parse_exact(text.data, text.length, "the response", err)
                                 : NULL;
        resolver->response_bytes = text.length;
        snprintf(resolver->id, sizeof resolver->id, "%s", id);
        buffer_free(&text);
    }
    resolver->read_bytes += resolver->response_bytes;
    return resolver->response;
}

/* A new reference, or NULL. */
static json_t *find_item(struct resolver *resolver, const char *item_id, struct error *err)
{
    const json_t *response = response_of(resolver, item_id, err);
    json_t *found = NULL, *item;
    size_t i;
    json_array_foreach (json_field(response, "output"), i, item)
        if (!found && translation_is(json_field(item, "id"), item_id))
            found = json_incref(item);
    if (!found)
        error_set(err, ERR_NOT_FOUND, "input",
                  "there is no stored item '%.80s' for this key; send the item in place of its "
                  "item_reference",
                  item_id);
    return found;
}

static bool resolve(struct resolver *resolver, json_t *items, size_t index, struct error *err)
{
    const char *id;
    if (!translation_need_string(json_array_get(items, index), "id", &id, err))
        return fail_field(err, "input", "input[%zu]: %s", index, err->message);
    if (resolver->read_bytes > MAX_STORED_BYTES)
        return fail_field(err, "input",
                          "input: each item_reference counts as its whole response, and they have "
                          "more than %s; send the items themselves",
                          size_text(MAX_STORED_BYTES).text);
    json_t *item = find_item(resolver, id, err);
    return item && json_array_set_new(items, index, item) == 0;
}

json_t *stored_resolve_references(struct response_store *store, const struct caller *caller,
                                  const json_t *items, struct error *err)
{
    struct resolver resolver = {.store = store, .caller = caller};
    json_t *resolved = items ? json_copy((json_t *)items) : json_array();
    for (size_t i = 0; i < json_array_size(resolved); i++)
        if (is_reference(json_array_get(resolved, i)) && !resolve(&resolver, resolved, i, err)) {
            json_decref(resolved);
            resolved = NULL;
        }
    json_decref(resolver.response);
    return resolved;
}
