#include "app/options/yaml_file.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"

#define MOST_DEPTH 32
#define DIGITS "0123456789_"

struct reading {
    yaml_parser_t parser;
    yaml_event_t event; /* the last that was read */
    const char *text;
    size_t line;         /* where an error is reported, from 1 */
    json_t *anchors;     /* for each name, its value and that value's size */
    uint64_t size_bytes; /* of the values so far */
    json_t *lines;
    struct error *err;
};

static bool advance(struct reading *reading)
{
    const yaml_parser_t *parser = &reading->parser;
    yaml_event_delete(&reading->event);
    if (yaml_parser_parse(&reading->parser, &reading->event)) {
        reading->line = reading->event.start_mark.line + 1;
        return true;
    }
    if (parser->error == YAML_READER_ERROR) {
        reading->line = 1;
        for (size_t i = 0; i < parser->problem_offset; i++)
            reading->line += reading->text[i] == '\n';
        return fail(reading->err, ERR_INVALID, "%s; save the file as UTF-8", parser->problem);
    }
    reading->line = parser->problem_mark.line + 1;
    if (!parser->context)
        return fail(reading->err, ERR_INVALID, "not valid YAML: %s", parser->problem);
    return fail(reading->err, ERR_INVALID, "not valid YAML: %s, %s from line %zu%s",
                parser->problem, parser->context, parser->context_mark.line + 1,
                strstr(parser->problem, "cannot start any token")
                    ? "; indent with spaces and not tabs, and quote a value that starts with a sign"
                    : "");
}

/* ---- Scalars */

static bool is_among(const char *text, const char *const *words)
{
    while (*words && strcasecmp(text, *words) != 0)
        words++;
    return *words;
}

/* NULL for what is no number in YAML 1.1, where a real has a point and its exponent a sign. */
static json_t *number_of(const char *text)
{
    const char *digits = text + (*text == '-' || *text == '+');
    const char *rest = digits + strspn(digits, DIGITS), *exponent = strpbrk(rest, "eE");
    bool is_whole = !*rest && (*digits != '0' || !digits[1]);
    bool is_real = *rest == '.' && (!exponent || exponent[1] == '-' || exponent[1] == '+');
    if ((!isdigit((unsigned char)*digits) && *digits != '.') || (!is_whole && !is_real))
        return NULL;

    struct buffer bare = {0};
    for (; *text; text++)
        if (*text != '_')
            buffer_append_byte(&bare, *text);
    char *end;
    errno = 0;
    text = buffer_text(&bare);
    json_t *number =
        is_whole ? json_integer(strtoll(text, &end, 10)) : json_real(strtod(text, &end));
    if (*end || errno) {
        json_decref(number);
        number = NULL;
    }
    buffer_free(&bare);
    return number;
}

static json_t *plain_value_of(const char *text)
{
    if (is_among(text, (const char *[]){"", "~", "null", NULL}))
        return json_null();
    if (is_among(text, (const char *[]){"true", "yes", "on", NULL}))
        return json_true();
    if (is_among(text, (const char *[]){"false", "no", "off", NULL}))
        return json_false();
    json_t *number = number_of(text);
    return number ? number : json_text(text);
}

static bool check_scalar(struct reading *reading)
{
    const char *text = (const char *)reading->event.data.scalar.value;
    const char *tag = (const char *)reading->event.data.scalar.tag;
    reading->size_bytes += reading->event.data.scalar.length;
    if (tag && strcmp(tag, YAML_STR_TAG) != 0)
        return fail(reading->err, ERR_UNSUPPORTED,
                    "tags are not supported; quote a value that starts with '!'");
    return strlen(text) == reading->event.data.scalar.length ||
           fail(reading->err, ERR_INVALID, "a value holds a NUL");
}

/* ---- Nodes. Each function starts at a node's first event and stops at its last. */

static bool read_node(struct reading *reading, unsigned depth, json_t **out);

static bool read_items(struct reading *reading, unsigned depth, json_t *array)
{
    while (advance(reading)) {
        json_t *item;
        if (reading->event.type == YAML_SEQUENCE_END_EVENT)
            return true;
        if (!read_node(reading, depth + 1, &item))
            break;
        json_array_append_new(array, item);
    }
    return false;
}

/* The key "<<" lends a mapping the members that it lacks, from one mapping or a list of them. */
static bool merge(struct reading *reading, json_t *object, json_t *lender)
{
    bool ok = json_is_array(lender) || json_object_update_missing(object, lender) == 0;
    for (size_t i = 0; ok && i < json_array_size(lender); i++)
        ok = json_object_update_missing(object, json_array_get(lender, i)) == 0;
    return ok || fail(reading->err, ERR_INVALID, "'<<' takes a mapping, or a list of them");
}

static void note_line(struct reading *reading, const char *key)
{
    if (!json_object_get(reading->lines, key))
        json_put(reading->lines, key, json_array());
    json_array_append_new(json_object_get(reading->lines, key),
                          json_integer((json_int_t)reading->line));
}

static bool read_member(struct reading *reading, unsigned depth, json_t *object)
{
    if (reading->event.type != YAML_SCALAR_EVENT)
        return fail(reading->err, ERR_INVALID, "a key must be a name");
    if (!check_scalar(reading))
        return false;
    char *key = xstrdup((const char *)reading->event.data.scalar.value);
    if (depth == 0)
        note_line(reading, key);
    json_t *value = NULL;
    bool ok = advance(reading) && read_node(reading, depth + 1, &value);
    if (ok && strcmp(key, "<<") == 0)
        ok = merge(reading, object, value);
    else if (ok)
        json_put(object, key, json_incref(value));
    json_decref(value);
    free(key);
    return ok;
}

static bool read_members(struct reading *reading, unsigned depth, json_t *object)
{
    while (advance(reading)) {
        if (reading->event.type == YAML_MAPPING_END_EVENT)
            return true;
        if (!read_member(reading, depth, object))
            break;
    }
    return false;
}

static bool read_alias(struct reading *reading, json_t **out)
{
    const char *name = (const char *)reading->event.data.alias.anchor;
    const json_t *anchor = json_object_get(reading->anchors, name);
    *out = json_incref(json_array_get(anchor, 0));
    reading->size_bytes += json_integer_value(json_array_get(anchor, 1));
    return anchor || fail(reading->err, ERR_INVALID,
                          "an alias has no anchor before it; quote a value that starts with '*'");
}

/* Leaves what it has read in *out even if it fails. */
static bool read_content(struct reading *reading, unsigned depth, json_t **out)
{
    const yaml_event_t *event = &reading->event;
    if (depth > MOST_DEPTH)
        return fail(reading->err, ERR_TOO_LARGE, "values are nested more than %d deep", MOST_DEPTH);
    if (event->type == YAML_ALIAS_EVENT)
        return read_alias(reading, out);
    if (event->type == YAML_SEQUENCE_START_EVENT)
        return read_items(reading, depth, *out = json_array());
    if (event->type == YAML_MAPPING_START_EVENT)
        return read_members(reading, depth, *out = json_object());
    const char *text = (const char *)event->data.scalar.value;
    *out = event->data.scalar.plain_implicit ? plain_value_of(text) : json_text(text);
    return check_scalar(reading);
}

static bool read_node(struct reading *reading, unsigned depth, json_t **out)
{
    const yaml_event_t *event = &reading->event;
    const yaml_char_t *name =
        event->type == YAML_SCALAR_EVENT           ? event->data.scalar.anchor
        : event->type == YAML_SEQUENCE_START_EVENT ? event->data.sequence_start.anchor
        : event->type == YAML_MAPPING_START_EVENT  ? event->data.mapping_start.anchor
                                                   : NULL;
    char *anchor = name ? xstrdup((const char *)name) : NULL;
    uint64_t before_bytes = reading->size_bytes++;
    json_t *value = NULL;
    bool ok = read_content(reading, depth, &value) &&
              (reading->size_bytes <= YAML_MAX_BYTES ||
               fail(reading->err, ERR_TOO_LARGE, "its aliases make the values larger than %s",
                    size_text(YAML_MAX_BYTES).text));
    if (ok && anchor)
        json_put(reading->anchors, anchor,
                 json_pack("[O, I]", value, (json_int_t)(reading->size_bytes - before_bytes)));
    free(anchor);
    if (ok)
        *out = value;
    else
        json_decref(value);
    return ok;
}

/* ---- The file */

/* An empty document, as after a stray "---", is passed over. */
static bool read_document(struct reading *reading, json_t *settings)
{
    json_t *value = NULL;
    bool ok = advance(reading);
    size_t line = reading->line;
    if (!ok || !read_node(reading, 0, &value))
        return false;
    reading->line = line;
    if (!json_is_null(value) && json_object_size(settings) > 0)
        ok = fail(reading->err, ERR_INVALID, "a second document starts here; remove the '---'");
    else if (!json_is_null(value) && json_object_update(settings, value) != 0)
        ok = fail(
            reading->err, ERR_INVALID,
            "settings are lines of the form 'name: value', with a plain space after the colon");
    json_decref(value);
    return ok;
}

static bool read_documents(struct reading *reading, json_t *settings)
{
    while (advance(reading)) {
        if (reading->event.type == YAML_STREAM_END_EVENT)
            return true;
        if (reading->event.type == YAML_DOCUMENT_START_EVENT && !read_document(reading, settings))
            break;
    }
    return false;
}

bool yaml_file_read(const char *path, struct yaml_file *out, struct error *err)
{
    *out = (struct yaml_file){json_object(), json_object()};
    struct buffer text = {0};
    bool ok = file_read(path, YAML_MAX_BYTES, &text, err);
    if (ok) {
        struct reading reading = {
            .text = buffer_text(&text), .anchors = json_object(), .lines = out->lines, .err = err};
        if (!yaml_parser_initialize(&reading.parser))
            abort(); /* out of memory, as in xmalloc */
        yaml_parser_set_input_string(&reading.parser, (const unsigned char *)reading.text,
                                     text.length);
        ok = read_documents(&reading, out->settings) ||
             fail_context(err, "%s, line %zu", path, reading.line);
        yaml_event_delete(&reading.event);
        yaml_parser_delete(&reading.parser);
        json_decref(reading.anchors);
    }
    buffer_free(&text);
    return ok;
}

void yaml_file_free(struct yaml_file *file)
{
    json_decref(file->settings);
    json_decref(file->lines);
}
