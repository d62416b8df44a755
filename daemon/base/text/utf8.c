#include "base/text/utf8.h"

#include <stdint.h>
#include <utf8proc.h>

enum utf8_kind utf8_scan(const char *bytes, size_t length, size_t *taken)
{
    const unsigned char *at = (const unsigned char *)bytes;
    unsigned lead = at[0];
    *taken = 1;
    if (lead < 0x80)
        return UTF8_CHARACTER;
    if (lead < 0xc2 || lead > 0xf4)
        return UTF8_INVALID;

    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    size_t needed = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    unsigned low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (; *taken < needed; ++*taken, low = 0x80, high = 0xbf) {
        if (*taken == length)
            return UTF8_UNFINISHED;
        if (at[*taken] < low || at[*taken] > high)
            return UTF8_INVALID;
    }
    return UTF8_CHARACTER;
}

bool utf8_is_valid(const char *bytes, size_t length)
{
    for (size_t at = 0, taken = 0; at < length; at += taken)
        if (utf8_scan(bytes + at, length - at, &taken) != UTF8_CHARACTER)
            return false;
    return true;
}

void utf8_append_repaired(struct buffer *out, const char *bytes, size_t length)
{
    for (size_t at = 0, taken = 0; at < length; at += taken) {
        if (utf8_scan(bytes + at, length - at, &taken) == UTF8_CHARACTER)
            buffer_append(out, bytes + at, taken);
        else
            buffer_append_text(out, UTF8_REPLACEMENT);
    }
}

/* C1 controls, line and paragraph separators, and the marks that reorder text. */
static bool disturbs_layout(int32_t code)
{
    return (code >= 0x80 && code <= 0x9f) || code == 0x61c || code == 0x200e || code == 0x200f ||
           (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

void utf8_append_escaped(struct buffer *out, const char *bytes, size_t length)
{
    for (size_t at = 0; at < length;) {
        int32_t code = 0;
        ptrdiff_t taken =
            utf8proc_iterate((const uint8_t *)bytes + at, (ptrdiff_t)(length - at), &code);
        if (taken < 0 || code < 0x20 || code == 0x7f) {
            buffer_printf(out, "\\x%02x", (unsigned char)bytes[at++]);
            continue;
        }
        if (disturbs_layout(code))
            buffer_printf(out, "\\u{%x}", (unsigned)code);
        else
            buffer_append(out, bytes + at, (size_t)taken);
        at += (size_t)taken;
    }
}
