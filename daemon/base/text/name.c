#include "base/text/name.h"

#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/text/cstring.h"

static bool is_printable(utf8proc_int32_t character)
{
    /* These two format characters are allowed, because some scripts and emoji need them. */
    const utf8proc_int32_t non_joiner = 0x200c, joiner = 0x200d;
    utf8proc_category_t category = utf8proc_category(character);
    return category != UTF8PROC_CATEGORY_CC && category != UTF8PROC_CATEGORY_ZL &&
           category != UTF8PROC_CATEGORY_ZP &&
           (category != UTF8PROC_CATEGORY_CF || character == non_joiner || character == joiner);
}

bool name_check(const char *name, const char *base_name, struct error *err)
{
    size_t length = name ? strlen(name) : 0;
    if (!length || length > MAX_NAME_BYTES)
        return fail(err, ERR_INVALID, "an adapter's name must have 1 to %d bytes, not %zu",
                    MAX_NAME_BYTES, length);
    for (const char *at = name; *at;) {
        utf8proc_int32_t character = 0;
        utf8proc_ssize_t taken = utf8proc_iterate((const utf8proc_uint8_t *)at, -1, &character);
        if (taken < 0)
            return fail(err, ERR_INVALID, "an adapter's name must be UTF-8");
        if (!is_printable(character))
            return fail(err, ERR_INVALID, "an adapter's name can't hold the unprintable U+%04X",
                        (unsigned)character);
        at += taken;
    }
    if (strchr(name, '@'))
        return fail(err, ERR_INVALID, "the name '%s' can't hold '@', which selects a version",
                    name);
    if (name[0] == ' ' || name[length - 1] == ' ')
        return fail(err, ERR_INVALID, "the name '%s' can't start or end with a space", name);
    if (base_name && strcmp(name, base_name) == 0)
        return fail(err, ERR_CONFLICT, "'%s' is the base model's name; choose another", name);
    return true;
}

bool source_has_term(const char *source, const char *name, long long number)
{
    if (!text_starts_with(source, MERGE_SOURCE_PREFIX))
        return false;
    const char *mix = source + strlen(MERGE_SOURCE_PREFIX);
    char term[MAX_NAME_BYTES + 32];
    snprintf(term, sizeof term, "%s@%lld:", name, number);
    for (const char *at = mix; (at = strstr(at, term)); at++)
        if (at == mix || at[-1] == '+')
            return true;
    return false;
}

char *name_of_step_zero(const char *text)
{
    const char *at = strchr(text, '@');
    return at && at > text && strcmp(at, "@0") == 0
               ? xasprintf("%.*s-step-0", (int)(at - text), text)
               : NULL;
}

bool key_name_check(const char *name, struct error *err)
{
    size_t length =
        strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-");
    return (length > 0 && length < KEY_NAME_BYTES && !name[length]) ||
           fail_field(err, "name", "a key's name is up to %d letters, digits, '.', '_' and '-'",
                      KEY_NAME_BYTES - 1);
}
