#include "app/options/origins.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/json/json.h"
#include "base/memory.h"
#include "base/text/cstring.h"

#define LETTERS "abcdefghijklmnopqrstuvwxyz"
#define DIGITS "0123456789"

/* SCHEME://HOST[:PORT], in lower case. */
static bool is_origin(const char *text)
{
    size_t scheme_length = strspn(text, LETTERS DIGITS "+-.");
    const char *host = text_after(text + scheme_length, "://");
    if (scheme_length == 0 || !host)
        return false;
    const char *rest = host + strspn(host, LETTERS DIGITS "-._");
    if (*host == '[') {
        rest = host + 1 + strspn(host + 1, DIGITS "abcdef:");
        if (*rest++ != ']')
            return false;
    }
    bool has_port = *rest == ':' && rest[1] && !rest[1 + strspn(rest + 1, DIGITS)];
    return rest > host && (!*rest || has_port);
}

static void drop_ending(char *text, const char *ending)
{
    if (text_ends_with(text, ending))
        text[strlen(text) - strlen(ending)] = '\0';
}

static bool add_origin(struct text_list *out, const char *text, struct error *err)
{
    char *origin = xstrdup(text);
    for (char *letter = origin; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    drop_ending(origin, "/");
    if (text_starts_with(origin, "http://"))
        drop_ending(origin, ":80");
    if (text_starts_with(origin, "https://"))
        drop_ending(origin, ":443");
    bool ok = strcmp(origin, "*") == 0 || is_origin(origin);
    text_list_add(out, "%s", origin);
    free(origin);
    return ok || fail(err, ERR_INVALID,
                      "'%s' is not an origin such as https://app.example.com: give a scheme, a "
                      "whole host name in ASCII, perhaps a port, and no path",
                      text);
}

static bool add_json(struct text_list *out, const char *text, struct error *err)
{
    json_t *list = json_parse(text, strlen(text), "the JSON list", err);
    bool ok = list != NULL;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        const char *origin = json_string_value(json_array_get(list, i));
        ok = origin ? add_origin(out, origin, err)
                    : fail(err, ERR_INVALID, "the JSON list must hold strings");
    }
    json_decref(list);
    return ok;
}

static bool add_words(struct text_list *out, char *text, struct error *err)
{
    bool ok = true;
    for (char *word; ok && (word = strsep(&text, ", \t\n"));)
        ok = !*word || add_origin(out, word, err);
    return ok;
}

bool origins_normalize(struct text_list *list, struct error *err)
{
    struct text_list origins = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < list->count; i++) {
        char *item = list->items[i];
        ok = *item == '[' ? add_json(&origins, item, err) : add_words(&origins, item, err);
    }
    text_list_free(list);
    *list = origins;
    return ok;
}
