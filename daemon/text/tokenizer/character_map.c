#include "text/tokenizer/character_map.h"

#include <string.h>
#include <utf8proc.h>

#include "base/text/utf8.h"
#include "text/unicode.h"

#define UNIT_BYTES 4
#define REPLACEMENT_LIMIT_BYTES 64

/* The library looks a longer grapheme up one character at a time. */
#define LONGEST_GRAPHEME_BYTES 5

static uint32_t word_at(const char *bytes, size_t index)
{
    uint32_t word = 0;
    memcpy(&word, bytes + index * UNIT_BYTES, sizeof word);
    return word;
}

static struct span replacements_of(struct span map)
{
    return span_part(map, UNIT_BYTES + (size_t)word_at(map.data, 0), map.length);
}

bool character_map_is_valid(struct span map)
{
    if (map.length < UNIT_BYTES || word_at(map.data, 0) > map.length - UNIT_BYTES)
        return false;
    struct span all = replacements_of(map);
    for (size_t at = 0, length = 0; at < all.length; at += length + 1)
        if ((length = strnlen(all.data + at, all.length - at)) > REPLACEMENT_LIMIT_BYTES)
            return false;
    return utf8_is_valid(all.data, all.length);
}

/* Past the end of the trie there is a unit that no byte leads to. */
static uint32_t unit_at(struct span map, size_t position)
{
    return position < word_at(map.data, 0) / UNIT_BYTES ? word_at(map.data, 1 + position)
                                                        : UINT32_MAX;
}

/* A unit has its label in the low byte, whether a key ends here in bit 8, and from bit 10 on the
 * offset of its children, which bit 9 scales. One that holds a value has its top bit set. */
static uint32_t children_offset(uint32_t unit)
{
    return unit >> 10 << (unit & 1U << 9 ? 8 : 0);
}

/* Like the library, it stops at the shortest key that starts the text. */
static bool append_replacement(struct span map, struct span text, struct buffer *out)
{
    size_t position = children_offset(unit_at(map, 0));
    for (size_t i = 0; i < text.length && text.data[i]; i++) {
        position ^= (uint8_t)text.data[i];
        uint32_t unit = unit_at(map, position);
        if ((unit & 0x800000ff) != (uint8_t)text.data[i])
            return false;
        position ^= children_offset(unit);
        if (!(unit & 1U << 8))
            continue;
        struct span all = replacements_of(map);
        size_t start = unit_at(map, position) & INT32_MAX;
        if (start >= all.length || (all.data[start] & 0xc0) == 0x80)
            return false;
        buffer_append(out, all.data + start, strnlen(all.data + start, all.length - start));
        return true;
    }
    return false;
}

static void append_grapheme(struct span map, struct span grapheme, size_t limit_bytes,
                            struct buffer *out)
{
    if (grapheme.length <= LONGEST_GRAPHEME_BYTES && append_replacement(map, grapheme, out))
        return;
    for (size_t start = 0, end = 0; start < grapheme.length && out->length <= limit_bytes;
         start = end) {
        unicode_next(grapheme, &end);
        if (!append_replacement(map, span_part(grapheme, start, end), out))
            buffer_append(out, grapheme.data + start, end - start);
    }
}

void character_map_apply(struct span map, struct span text, size_t limit_bytes, struct buffer *out)
{
    size_t start = 0;
    int32_t previous = 0, state = 0;
    for (size_t at = 0, next = 0; at < text.length && out->length <= limit_bytes; at = next) {
        int32_t character = unicode_next(text, &next);
        if (at > 0 && utf8proc_grapheme_break_stateful(previous, character, &state)) {
            append_grapheme(map, span_part(text, start, at), limit_bytes, out);
            start = at;
        }
        previous = character;
    }
    append_grapheme(map, span_part(text, start, text.length), limit_bytes, out);
}
