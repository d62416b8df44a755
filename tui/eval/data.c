#include "tui/eval/data.h"

#include <inttypes.h>
#include <string.h>

#include "base/text/cstring.h"
#include "tui/client/reply.h"

/* With one more row of the largest size, this fits in a request's body. */
#define BATCH_BYTES MIB

#define ROWS_AT_ONCE 256

/* ---- The forms of a row */

/* A table has an empty cell where JSON has no member. */
static json_t *filled(const json_t *given, const char *key)
{
    json_t *value = json_field(given, key);
    return json_is_string(value) && !json_string_length(value) ? NULL : value;
}

/* In CSV, and in JSONL that was made from it, a list or an object is JSON in a string. */
static bool copy_nested(const json_t *given, const char *key, json_t *row, struct error *err)
{
    json_t *value = filled(given, key);
    if (!json_is_string(value))
        return !value || json_object_set(row, key, value) == 0;
    json_t *parsed =
        json_parse_exact(json_string_value(value), json_string_length(value), key, err);
    return parsed && json_object_set_new(row, key, parsed) == 0;
}

static bool read_conversation(const json_t *given, json_t *row, struct error *err)
{
    return copy_nested(given, "messages", row, err) && copy_nested(given, "tools", row, err) &&
           copy_nested(given, "chat_template_kwargs", row, err) &&
           (json_array_size(json_field(row, "messages")) ||
            fail(err, ERR_INVALID, "messages must be a list of messages"));
}

/* TRL's form with two lists of messages, of which only the second has answers. */
static bool join_conversation(const json_t *given, json_t *row, struct error *err)
{
    json_t *messages = json_deep_copy(json_field(given, "prompt")), *message;
    size_t i;
    json_array_foreach (messages, i, message)
        if (text_is(message, "role", "assistant"))
            json_put(message, "weight", json_integer(0));
    json_array_extend(messages, json_field(given, "completion"));
    json_put(row, "messages", messages);
    return read_conversation(given, row, err);
}

static bool copy_text(const json_t *given, const char *key, json_t *row, struct error *err)
{
    json_t *value = json_field(given, key);
    if (json_is_integer(value)) /* which is what a column of numbers becomes */
        return json_object_set_new(row, key, json_sprintf("%lld", json_integer_value(value))) == 0;
    if (!json_is_string(value))
        return fail(err, ERR_INVALID, value ? "%s must be a string" : "it has no %s", key);
    return json_object_set(row, key, value) == 0;
}

static bool read_form(const json_t *given, json_t *row, struct error *err)
{
    if (!json_is_object(given))
        return fail(err, ERR_INVALID, "a row must be a JSON object");
    if (filled(given, "messages"))
        return read_conversation(given, row, err);
    if (json_is_array(json_field(given, "prompt")) &&
        json_array_size(json_field(given, "completion")))
        return join_conversation(given, row, err);
    if (filled(given, "completion"))
        return copy_text(given, "prompt", row, err) && copy_text(given, "completion", row, err);
    if (filled(given, "text"))
        return copy_text(given, "text", row, err);
    if (json_object_get(given, "prompt") || json_object_get(given, "text"))
        return fail(err, ERR_INVALID, "its %s is missing or empty",
                    json_object_get(given, "prompt") ? "completion" : "text");
    return fail(err, ERR_INVALID, "a row needs messages, prompt and completion, or text");
}

/* A label becomes text, as it is in CSV. One that is a list is left for a classifier to refuse. */
static void copy_label(const json_t *given, json_t *row)
{
    json_t *label = filled(given, "label");
    struct buffer text = {0};
    if (json_is_string(label)) {
        json_object_set(row, "label", label);
    } else if (label) {
        json_append(&text, label);
        json_put(row, "label", json_bytes(text.data, text.length));
    }
    buffer_free(&text);
}

/* ---- Rows */

static bool next_filled_line(struct lines *lines, struct error *err)
{
    while (lines_next(lines, err))
        if (!line_is_blank(&lines->line))
            return true;
    return false;
}

static json_t *next_json_row(struct data *data, uint64_t *line, struct error *err)
{
    struct lines *lines = &data->lines;
    if (!data->line_waits && !next_filled_line(lines, err))
        return NULL;
    data->line_waits = false;
    *line = lines->number;
    const char *text = buffer_text(&lines->line), *start = text + strspn(text, " \t");
    json_t *row = json_parse_exact(text, lines->line.length, "the row", err);
    char *own_line =
        row ? NULL : strstr(err->message, "(line 1, column"); /* which is not the file's */
    if (own_line)
        memmove(own_line + 1, strchr(own_line, 'c'), strlen(strchr(own_line, 'c')) + 1);
    if (*start == '[' || strcmp(start, "{") == 0) {
        json_decref(row);
        row = NULL;
        error_set(err, ERR_INVALID, "",
                  "JSONL has one whole object on each line, and `jq -c %s` writes that",
                  *start == '[' ? "'.[]'" : ".");
    }
    if (!row)
        error_prefix(err, "line %" PRIu64, *line);
    return row;
}

static void note_row(struct data *data, struct digest digest)
{
    for (size_t i = 0; i < data->different_rows; i++)
        if (digest_equal(&data->different[i], &digest))
            return;
    data->different[data->different_rows++] = digest;
}

static void add_to_digest(struct data *data, const json_t *row)
{
    struct buffer text = {0};
    json_append(&text, row);
    hasher_add(data->hasher, text.data, text.length);
    if (data->different_rows < FEWEST_ROWS)
        note_row(data, digest_of(text.data, text.length));
    buffer_free(&text);
}

/* NULL with ERR_NONE at the end. */
static json_t *next_row(struct data *data, struct error *err)
{
    uint64_t line = 0;
    json_t *given =
        data->csv ? csv_rows_next(data->csv, &line, err) : next_json_row(data, &line, err);
    if (!given)
        return NULL;
    json_t *row = json_object();
    if (read_form(given, row, err)) {
        copy_label(given, row);
        add_to_digest(data, row);
        json_put_count(row, "line", line);
    } else {
        error_prefix(err, "line %" PRIu64, line);
        json_decref(row);
        row = NULL;
    }
    json_decref(given);
    return row;
}

/* The first reading sets the digest, and the later ones have to arrive at it. */
static bool finish_reading(struct data *data, struct error *err)
{
    struct digest digest = hasher_finish(data->hasher);
    data->hasher = NULL;
    if (data->size_bytes)
        return digest_equal(&digest, &data->digest) ||
               fail(err, ERR_CONFLICT, "it was changed during the evaluation");
    data->digest = digest;
    data->size_bytes = data->lines.read_bytes;
    return true;
}

json_t *data_read(struct data *data, size_t most, struct error *err)
{
    json_t *rows = json_array();
    uint64_t limit_bytes = data->lines.read_bytes + BATCH_BYTES;
    while (data->hasher && json_array_size(rows) < most && data->lines.read_bytes < limit_bytes) {
        json_t *row = next_row(data, err);
        if (row) {
            json_array_append_new(rows, row);
        } else if (err->code || !finish_reading(data, err)) {
            error_prefix(err, "%s", data->path);
            json_decref(rows);
            return NULL;
        }
    }
    return rows;
}

/* ---- The file */

static void stop_reading(struct data *data)
{
    csv_rows_close(data->csv);
    data->csv = NULL;
    lines_close(&data->lines);
    if (data->hasher)
        hasher_finish(data->hasher);
    data->hasher = NULL;
}

static bool start_reading(struct data *data, struct error *err)
{
    if (!lines_open(data->file, &data->lines, err))
        return false;
    if (!next_filled_line(&data->lines, err))
        return !err->code && fail(err, ERR_INVALID, "it has no rows");
    const char *text = buffer_text(&data->lines.line);
    char first = text[strspn(text, " \t")];
    data->hasher = hasher_new();
    data->line_waits = first == '{' || first == '[' || text_ends_with(data->path, ".jsonl");
    return data->line_waits || (data->csv = csv_rows_open(&data->lines, err));
}

bool data_rewind(struct data *data, struct error *err)
{
    stop_reading(data);
    return start_reading(data, err) || fail_context(err, "%s", data->path);
}

/* A pipe can be read only once, so it is copied to a file without a name. */
static bool open_file(struct data *data, struct error *err)
{
    FILE *given = strcmp(data->path, "-") == 0 ? stdin : fopen(data->path, "rbe");
    if (!given)
        return fail_errno(err, "open %s", data->path);
    if (given != stdin && fseek(given, 0, SEEK_SET) == 0) {
        data->file = given;
        return true;
    }
    char chunk[16384];
    bool ok = (data->file = tmpfile());
    while (ok && !feof(given)) {
        size_t length = fread(chunk, 1, sizeof chunk, given);
        ok = !ferror(given) && fwrite(chunk, 1, length, data->file) == length;
    }
    ok = (ok && fflush(data->file) == 0) || fail_errno(err, "copy %s to /tmp", data->path);
    if (given != stdin)
        fclose(given);
    return ok;
}

bool data_open(const char *path, struct data *out, struct error *err)
{
    *out = (struct data){path, strrchr(path, '/') ? strrchr(path, '/') + 1 : path, .rows = 0};
    if (!open_file(out, err) || !data_rewind(out, err))
        return false;
    while (out->hasher) {
        json_t *rows = data_read(out, ROWS_AT_ONCE, err);
        if (!rows)
            return false;
        out->rows += json_array_size(rows);
        json_decref(rows);
    }
    return out->rows || fail(err, ERR_INVALID, "%s: it has no rows", path);
}

void data_close(struct data *data)
{
    stop_reading(data);
    if (data->file)
        fclose(data->file);
}
