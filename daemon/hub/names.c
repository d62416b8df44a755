/* names.c - the syntax of sources, commits and file names. */
#include "hub/names.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "base/text/utf8.h"
#include "hub/hub.h"

enum {
    NAME_LIMIT = 96
};

static const char name_characters[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";

bool hub_is_hex(const char *text, size_t digits)
{
    return strspn(text, "0123456789abcdef") == digits && text[digits] == '\0';
}

bool hub_is_commit(const char *revision)
{
    return hub_is_hex(revision, 40) || hub_is_hex(revision, 64);
}

bool hub_is_inner_path(const char *path)
{
    for (const char *part = path;; part++) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length)
            return false;
        part += length;
        if (*part == '\0')
            return true;
    }
}

/* The hub's rule for names. It forbids "--", which the cache uses as a separator, so no two
 * repositories share a cache folder. */
static bool is_name(const char *name)
{
    size_t length = strlen(name);
    return length > 0 && length <= NAME_LIMIT && strspn(name, name_characters) == length &&
           !strchr("-.", name[0]) && !strchr("-.", name[length - 1]) && !strstr(name, "--") &&
           !strstr(name, "..") && !text_ends_with(name, ".git");
}

static bool is_typed_path(const char *text, size_t capacity)
{
    for (const char *at = text; *at; at++)
        if ((unsigned char)*at < ' ' || *at == '\x7f')
            return false;
    return strlen(text) < capacity && utf8_is_valid(text, strlen(text)) && hub_is_inner_path(text);
}

/* Cuts `text` into its parts, and returns what is wrong with them or NULL. */
static const char *split_source(char *text, bool allow_bare_name, struct hub_source *out)
{
    if (strstr(text, "://"))
        return "give ORG/NAME in place of the URL";
    if (text[0] != '\0' && strchr("/.~", text[0]))
        return "it looks like a path";

    char *revision = text;
    char *subfolder = strsep(&revision, "@");
    size_t length = strlen(subfolder);
    if (length > 0 && subfolder[length - 1] == '/')
        subfolder[length - 1] = '\0';
    const char *first = strsep(&subfolder, "/");
    const char *second = strsep(&subfolder, "/");

    if (!second && !allow_bare_name)
        return "write ORG/NAME[/SUBFOLDER][@REVISION]";
    if (!is_name(first) || (second && !is_name(second)))
        return "ORG and NAME are 1 to 96 letters, digits, '-', '_' and '.', without '--', '..', "
               "a final '.git', or '-' or '.' at either end";
    if (subfolder && !is_typed_path(subfolder, sizeof out->subfolder))
        return "the subfolder must be a plain path inside the repository";
    if (revision && !is_typed_path(revision, sizeof out->revision))
        return "a branch, tag or commit must follow '@'";

    snprintf(out->repository, sizeof out->repository, "%s%s%s", first, second ? "/" : "",
             second ? second : "");
    snprintf(out->subfolder, sizeof out->subfolder, "%s", subfolder ? subfolder : "");
    snprintf(out->revision, sizeof out->revision, "%s", revision ? revision : "main");
    return NULL;
}

bool hub_source_parse(const char *text, bool allow_bare_name, struct hub_source *out,
                      struct error *err)
{
    char *copy = xstrdup(text);
    const char *problem = split_source(copy, allow_bare_name, out);
    free(copy);
    return !problem || fail(err, ERR_INVALID, "'%.200s' is not a hub id: %s", text, problem);
}

struct hub_source_text hub_source_text(const struct hub_source *source)
{
    struct hub_source_text out;
    bool on_main = strcmp(source->revision, "main") == 0;
    snprintf(out.text, sizeof out.text, "%s%s%s%s%s", source->repository,
             *source->subfolder ? "/" : "", source->subfolder, on_main ? "" : "@",
             on_main ? "" : source->revision);
    return out;
}
