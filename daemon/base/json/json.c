#include "base/json/json.h"

#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/files/lfs.h"
#include "base/json/size.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "base/text/utf8.h"

#define FILE_LIMIT_BYTES (256 * MIB)
#define PARSE_FLAGS (JSON_DECODE_ANY | JSON_ALLOW_NUL)

#define WIDE_KEY "\xef\xb7\x90" /* U+FDD0, a noncharacter */
#define WIDE_OPENING "{\"" WIDE_KEY "\":\""
#define WIDE_CLOSING "\"}"
#define FEWEST_WIDE_DIGITS 19

/* ---- Numbers that jansson can't hold */

static bool word_is(const char *word, size_t length, const char *expected)
{
    return length == strlen(expected) && memcmp(word, expected, length) == 0;
}

static bool is_not_finite(const char *word, size_t length)
{
    return word_is(word, length, "NaN") || word_is(word, length, "Infinity") ||
           word_is(word, length, "-Infinity");
}

/* The word must be followed by a byte that is no digit. */
static bool is_wide_integer(const char *word, size_t length)
{
    size_t sign = *word == '-', digits = strspn(word + sign, "0123456789");
    if (digits < FEWEST_WIDE_DIGITS || sign + digits != length || word[sign] == '0')
        return false;
    const char *widest = sign ? "9223372036854775808" : "9223372036854775807";
    return digits > FEWEST_WIDE_DIGITS || memcmp(word + sign, widest, digits) > 0;
}

const char *json_wide_number(const json_t *value)
{
    const json_t *spelling = json_object_size(value) == 1 ? json_object_get(value, WIDE_KEY) : NULL;
    const char *word = json_string_value(spelling);
    size_t length = json_string_length(spelling);
    return word && (is_wide_integer(word, length) || is_not_finite(word, length)) ? word : NULL;
}

const char *json_wide_integer(const json_t *value)
{
    const char *word = json_wide_number(value);
    return word && !is_not_finite(word, strlen(word)) ? word : NULL;
}

int json_compare_digits(const char *a, const char *b)
{
    int sign = *a == '-' ? -1 : 1;
    if ((*a == '-') != (*b == '-'))
        return sign;
    if (strlen(a) != strlen(b))
        return strlen(a) > strlen(b) ? sign : -sign;
    return sign > 0 ? strcmp(a, b) : strcmp(b, a);
}

json_t *json_unsigned(uint64_t value)
{
    return value <= INT64_MAX ? json_integer((json_int_t)value)
                              : json_pack("{s:o}", WIDE_KEY, json_sprintf("%" PRIu64, value));
}

/* Replaces the wide numbers that jansson wrote from `start` on by their spellings. Inside a string
 * a quote is escaped, so WIDE_OPENING can only be the start of an object. */
static void unwrap_wide_numbers(struct buffer *out, size_t start)
{
    if (out->length == start || !strstr(out->data + start, WIDE_OPENING))
        return;
    char *to = out->data + start;
    for (const char *from = to; *from;) {
        const char *word = text_after(from, WIDE_OPENING);
        size_t length = word ? strcspn(word, "\"") : 0;
        if (word && text_starts_with(word + length, WIDE_CLOSING) &&
            (is_wide_integer(word, length) || is_not_finite(word, length))) {
            to = (char *)memmove(to, word, length) + length;
            from = word + length + strlen(WIDE_CLOSING);
        } else {
            *to++ = *from++;
        }
    }
    buffer_truncate(out, to - out->data);
}

/* ---- Parsing */

/* Appends one unquoted word in a form that jansson takes. */
static void append_word(struct buffer *out, const char *word, size_t length, bool exact)
{
    size_t start = out->length;
    buffer_append(out, word, length);
    bool integer = is_wide_integer(out->data + start, length);
    if (!integer && !is_not_finite(word, length))
        return;
    errno = 0;
    uint64_t bits = strtoull(out->data + start, NULL, 10);
    bool fits_bits = *word != '-' && errno != ERANGE;
    buffer_truncate(out, start);
    if (exact)
        buffer_printf(out, WIDE_OPENING "%.*s" WIDE_CLOSING, (int)length, word);
    else if (!integer)
        buffer_append_text(out, "null");
    else if (fits_bits)
        buffer_printf(out, "%" PRId64, (int64_t)bits);
    else /* such as a tokenizer's model_max_length of 10^30 */
        buffer_printf(out, "%.*s.0", (int)length, word);
}

/* Rewrites the words that Python's json module writes and jansson refuses. */
static void respell(struct buffer *out, const char *text, size_t length, bool exact)
{
    static const char separators[] = "\"{}[],: \t\r\n";
    for (size_t at = 0, end = 0; at < length; at = end) {
        end = at + 1;
        if (text[at] == '"') {
            while (end < length && text[end] != '"')
                end += text[end] == '\\' ? 2 : 1;
            end = MIN(end + 1, length);
        } else if (!strchr(separators, text[at])) {
            while (end < length && !strchr(separators, text[end]))
                end++;
            append_word(out, text + at, end - at, exact);
            continue;
        }
        buffer_append(out, text + at, end - at);
    }
}

static json_t *parse(const char *text, size_t length, bool exact, size_t flags, const char *what,
                     struct error *err)
{
    if (length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0) {
        text += 3;
        length -= 3;
    }
    json_error_t problem;
    json_t *value = json_loadb(length ? text : "", length, PARSE_FLAGS | flags, &problem);
    if (value || !lfs_check_not_pointer(text, length, what, err))
        return value;

    struct buffer respelled = {0};
    respell(&respelled, text, length, exact);
    value = json_loadb(buffer_text(&respelled), respelled.length, PARSE_FLAGS | flags, &problem);
    buffer_free(&respelled);
    if (!value)
        fail(err, ERR_INVALID, "%s is not valid JSON: %s (line %d, column %d)", what, problem.text,
             problem.line, problem.column);
    return value;
}

json_t *json_parse(const char *text, size_t length, const char *what, struct error *err)
{
    return parse(text, length, false, 0, what, err);
}

json_t *json_parse_exact(const char *text, size_t length, const char *what, struct error *err)
{
    return parse(text, length, true, 0, what, err);
}

json_t *json_parse_unique(const char *text, size_t length, const char *what, struct error *err)
{
    return parse(text, length, false, JSON_REJECT_DUPLICATES, what, err);
}

json_t *json_parse_file(const char *path, struct error *err)
{
    struct buffer text = {0};
    json_t *value = NULL;
    if (file_read(path, FILE_LIMIT_BYTES, &text, err) &&
        json_check_values(json_count_values(text.data, text.length), MAX_FILE_VALUES, path, err))
        value = json_parse(text.data, text.length, path, err);
    buffer_free(&text);
    if (value && !json_is_object(value)) {
        fail(err, ERR_INVALID, "%s must hold a JSON object", path);
        json_decref(value);
        return NULL;
    }
    return value;
}

/* ---- Writing */

json_t *json_bytes(const char *bytes, size_t length)
{
    if (utf8_is_valid(bytes, length))
        return json_stringn_nocheck(length ? bytes : "", length);
    struct buffer repaired = {0};
    utf8_append_repaired(&repaired, bytes, length);
    json_t *value = json_stringn_nocheck(repaired.data, repaired.length);
    buffer_free(&repaired);
    return value;
}

json_t *json_text(const char *text)
{
    return text ? json_bytes(text, strlen(text)) : json_null();
}

json_t *json_finite(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *json_milliseconds(int64_t duration_us)
{
    return duration_us < 0 ? json_null() : json_real((double)duration_us / 1000);
}

void json_put(json_t *object, const char *key, json_t *value)
{
    json_object_set_new_nocheck(object, key, value);
}

void json_put_count(json_t *object, const char *key, uint64_t count)
{
    json_put(object, key, json_integer((json_int_t)count));
}

static int append_piece(const char *piece, size_t length, void *out)
{
    buffer_append(out, piece, length);
    return 0;
}

static void append_with_digits(struct buffer *out, const json_t *value, int digits)
{
    size_t start = out->length;
    json_dump_callback(value, append_piece, out,
                       JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
    unwrap_wide_numbers(out, start);
}

void json_append(struct buffer *out, const json_t *value)
{
    /* Fifteen digits print 0.3 as 0.3, and hold every float exactly enough to read it back. */
    append_with_digits(out, value, DBL_DIG);
}

void json_append_in_full(struct buffer *out, const json_t *value)
{
    append_with_digits(out, value, DBL_DECIMAL_DIG);
}

/* ---- Reading members */

json_t *json_field(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

bool json_as_number(const json_t *value, double *out)
{
    const char *wide = json_wide_number(value);
    *out = wide ? strtod(wide, NULL) : json_number_value(value);
    return wide || json_is_number(value);
}

bool json_as_integer(const json_t *value, int64_t *out)
{
    if (json_is_integer(value)) {
        *out = json_integer_value(value);
        return true;
    }
    double real = json_real_value(value);
    if (!json_is_real(value) || real != floor(real) || fabs(real) > 0x1p53)
        return false;
    *out = (int64_t)real;
    return true;
}

bool json_read_bool(const json_t *object, const char *key, bool *out, struct error *err)
{
    const json_t *value = json_field(object, key);
    if (!value)
        return true;
    if (!json_is_boolean(value))
        return fail_field(err, key, "%s must be true or false", key);
    *out = json_is_true(value);
    return true;
}

bool json_read_integer(const json_t *object, const char *key, int64_t lowest, int64_t highest,
                       int64_t *out, struct error *err)
{
    const json_t *value = json_field(object, key);
    int64_t number = 0;
    if (!value)
        return true;
    if (json_wide_integer(value))
        return fail_field(err, key, "%s must be from %" PRId64 " to %" PRId64 ", not %.40s", key,
                          lowest, highest, json_wide_integer(value));
    if (!json_as_integer(value, &number))
        return fail_field(err, key, "%s must be an integer", key);
    if (number < lowest || number > highest)
        return fail_field(err, key, "%s must be from %" PRId64 " to %" PRId64 ", not %" PRId64, key,
                          lowest, highest, number);
    *out = number;
    return true;
}

bool json_read_count(const json_t *object, const char *key, uint32_t lowest, uint32_t highest,
                     uint32_t *out, struct error *err)
{
    int64_t number = *out;
    if (!json_read_integer(object, key, lowest, highest, &number, err))
        return false;
    *out = (uint32_t)number;
    return true;
}

bool json_read_number(const json_t *object, const char *key, double lowest, double highest,
                      double *out, struct error *err)
{
    const json_t *value = json_field(object, key);
    if (!value)
        return true;
    double number;
    if (!json_as_number(value, &number) || isnan(number))
        return fail_field(err, key, "%s must be a number", key);
    if (number < lowest || number > highest)
        return fail_field(err, key, "%s must be from %g to %g, not %g", key, lowest, highest,
                          number);
    *out = number;
    return true;
}

bool json_read_string(const json_t *object, const char *key, const char **out, struct error *err)
{
    const json_t *value = json_field(object, key);
    if (!value)
        return true;
    if (!json_is_string(value))
        return fail_field(err, key, "%s must be a string", key);
    if (strlen(json_string_value(value)) != json_string_length(value))
        return fail_field(err, key, "%s must not hold a NUL character", key);
    *out = json_string_value(value);
    return true;
}
