#include "text/unicode.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/size.h"

static bool is_continuation(char byte)
{
    return ((uint8_t)byte & 0xc0) == 0x80;
}

int32_t unicode_next(struct span text, size_t *at)
{
    const uint8_t *bytes = (const uint8_t *)text.data + *at;
    int32_t character = bytes[0];
    utf8proc_ssize_t taken = 1;
    if (character >= 0x80)
        taken = utf8proc_iterate(bytes, (utf8proc_ssize_t)(text.length - *at), &character);
    *at += taken > 0 ? (size_t)taken : 1;
    return taken > 0 ? character : 0xfffd;
}

int32_t unicode_previous(struct span text, size_t *at)
{
    do
        --*at;
    while (*at > 0 && is_continuation(text.data[*at]));
    size_t start = *at;
    return unicode_next(text, &start);
}

size_t unicode_count(struct span text)
{
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++)
        count += !is_continuation(text.data[i]);
    return count;
}

void unicode_append(struct buffer *out, int32_t character)
{
    uint8_t bytes[4];
    buffer_append(out, bytes, (size_t)utf8proc_encode_char(character, bytes));
}

bool unicode_is_space(int32_t character)
{
    if (character <= 0x85)
        return character == ' ' || (character >= '\t' && character <= '\r') || character == 0x85;
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool unicode_is_word(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || character == 0x200c || character == 0x200d;
}

/* ---- Normal forms. utf8proc decomposes and composes; its own ordering of marks is quadratic. */

struct characters {
    int32_t *items;
    size_t count;
    size_t capacity;
    struct normal_form form;
};

static uint64_t combining_class(int32_t character)
{
    return (uint64_t)utf8proc_get_property(character)->combining_class;
}

static int compare_keys(const void *a, const void *b)
{
    uint64_t left = *(const uint64_t *)a;
    uint64_t right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* A stable sort by class: each key is the class, the position and the character. */
static void sort_marks(int32_t *marks, size_t count)
{
    uint64_t *keys = xcalloc(count, sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << 56 | (uint64_t)i << 21 | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & 0x1fffff);
    free(keys);
}

/* Appends the decomposed characters in their form, and empties the list. */
static void flush(struct buffer *out, struct characters *pending)
{
    if (!pending->items)
        return;
    for (size_t start = 0, end = 0; start < pending->count; start = end + 1) {
        for (end = start; end < pending->count && combining_class(pending->items[end]);)
            end++;
        if (end - start > 1)
            sort_marks(pending->items + start, end - start);
    }
    utf8proc_ssize_t count = (utf8proc_ssize_t)pending->count;
    if (pending->form.composed)
        count = utf8proc_normalize_utf32(pending->items, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        unicode_append(out, pending->items[i]);
    pending->count = 0;
}

static void append_in_form(struct buffer *out, struct span text, struct characters *pending)
{
    enum {
        LONGEST_DECOMPOSITION = 18,
        /* This vowel composes with nothing, but utf8proc lets a Hangul syllable swallow it. */
        JUNGSEONG_O_YAE = 0x11a7,
    };
    utf8proc_option_t options =
        UTF8PROC_DECOMPOSE | (pending->form.compatible ? UTF8PROC_COMPAT : 0);
    for (size_t at = 0; at < text.length;) {
        int32_t character = unicode_next(text, &at);
        if (character == JUNGSEONG_O_YAE)
            flush(out, pending);
        pending->items =
            array_reserve(pending->items, &pending->capacity,
                          pending->count + LONGEST_DECOMPOSITION, sizeof *pending->items);
        pending->count += (size_t)utf8proc_decompose_char(
            character, pending->items + pending->count, LONGEST_DECOMPOSITION, options, NULL);
    }
    flush(out, pending);
}

void unicode_append_normalized(struct buffer *out, struct span text, struct normal_form form)
{
    /* ASCII stays as it is, except for the last character before something else. */
    struct characters pending = {.form = form};
    for (size_t done = 0, end = 0; done < text.length; done = end) {
        while (end < text.length && (uint8_t)text.data[end] < 0x80)
            end++;
        size_t start = end > done ? end - 1 : end;
        while (end < text.length && (uint8_t)text.data[end] >= 0x80)
            end++;
        buffer_append(out, text.data + done, start - done);
        append_in_form(out, span_part(text, start, end), &pending);
    }
    free(pending.items);
}
