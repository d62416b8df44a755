#include "base/json.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json_size.h"
#include "base/size.h"
#include "base/utf8.h"

#define FILE_LIMIT_BYTES (256 * MIB)
#define PARSE_FLAGS (JSON_DECODE_ANY | JSON_ALLOW_NUL)

static bool word_is(const char *word, size_t length, const char *expected)
{
    return length == strlen(expected) && memcmp(word, expected, length) == 0;
}

/* Appends one unquoted word in a form that jansson takes. */
static void append_word(struct buffer *out, const char *word, size_t length)
{
    if (word_is(word, length, "NaN") || word_is(word, length, "Infinity") ||
        word_is(word, length, "-Infinity")) {
        buffer_append_text(out, "null");
        return;
    }
    size_t start = out->length;
    buffer_append(out, word, length);
    if (length < 19 || strspn(out->data + start, "0123456789") != length)
        return;
    errno = 0;
    uint64_t value = strtoull(out->data + start, NULL, 10);
    if (errno == ERANGE) {
        buffer_append_text(out, ".0"); /* such as a tokenizer's model_max_length of 10^30 */
    } else if (value > INT64_MAX) {
        buffer_truncate(out, start);
        buffer_printf(out, "%" PRId64, (int64_t)value);
    }
}

/* Rewrites the words that Python's json module writes and jansson refuses. */
static void respell(struct buffer *out, const char *text, size_t length)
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
            append_word(out, text + at, end - at);
            continue;
        }
        buffer_append(out, text + at, end - at);
    }
}

json_t *json_parse(const char *text, size_t length, const char *what, struct error *err)
{
    if (length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0) {
        text += 3;
        length -= 3;
    }
    json_error_t problem;
    json_t *value = json_loadb(length ? text : "", length, PARSE_FLAGS, &problem);
    if (value)
        return value;

    struct buffer respelled = {0};
    respell(&respelled, text, length);
    value = json_loadb(buffer_text(&respelled), respelled.length, PARSE_FLAGS, &problem);
    buffer_free(&respelled);
    if (!value)
        fail(err, ERR_INVALID, "%s is not valid JSON: %s (line %d, column %d)", what, problem.text,
             problem.line, problem.column);
    return value;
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

static int append_piece(const char *piece, size_t length, void *out)
{
    buffer_append(out, piece, length);
    return 0;
}

void json_append(struct buffer *out, const json_t *value)
{
    /* Fifteen digits print 0.3 as 0.3, and hold every float exactly enough to read it back. */
    json_dump_callback(value, append_piece, out,
                       JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
}

json_t *json_field(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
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
    if (!json_is_number(value))
        return fail_field(err, key, "%s must be a number", key);
    double number = json_number_value(value);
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
