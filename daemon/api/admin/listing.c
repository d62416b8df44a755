/* listing.c - the catalog filtered, sorted and paged. One table gives a row's fields and orders. */
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "api/admin/answers.h"
#include "base/memory.h"
#include "control/reports/traffic.h"
#include "control/tiers/placement.h"

struct entry {
    const struct adapter_row *row;
    struct placement placement;
    struct usage usage;
    double rate;
};

/* ---- Fields */

enum field {
    FIELD_NAME,
    FIELD_VERSION,
    FIELD_DIGEST,
    FIELD_RANK,
    FIELD_BYTES,
    FIELD_TIER,
    FIELD_PINNED,
    FIELD_REQUESTS,
    FIELD_LAST_SWAP,
    FIELD_STATE,
    FIELD_PROGRESS,
    FIELD_DISABLED,
    FIELD_VERSIONS,
    FIELD_PREVIOUS,
    FIELD_CANARY,
    FIELD_RUNNING,
    FIELD_WAITING,
    FIELD_RATE,
    FIELD_ERRORS,
    FIELD_LAST_USED,
    FIELD_ADDED,
    FIELD_SOURCE,
    FIELD_LIVE,
    FIELD_COPIES,
    FIELD_LAST_READ,
    FIELD_TASK,
    FIELD_COUNT,
};

enum field_type {
    TYPE_TEXT,
    TYPE_BOOLEAN,
    TYPE_INTEGER, /* these two are null when negative */
    TYPE_REAL,
};

static const struct {
    const char *key;
    enum field_type type;
} fields[] = {
    [FIELD_NAME] = {"name", TYPE_TEXT},
    [FIELD_VERSION] = {"version", TYPE_INTEGER},
    [FIELD_DIGEST] = {"digest", TYPE_TEXT},
    [FIELD_RANK] = {"rank", TYPE_INTEGER},
    [FIELD_BYTES] = {"bytes", TYPE_INTEGER},
    [FIELD_TIER] = {"tier", TYPE_TEXT},
    [FIELD_PINNED] = {"pinned", TYPE_BOOLEAN},
    [FIELD_REQUESTS] = {"requests", TYPE_INTEGER},
    [FIELD_LAST_SWAP] = {"last_swap_ms", TYPE_REAL},
    [FIELD_STATE] = {"state", TYPE_TEXT},
    [FIELD_PROGRESS] = {"progress", TYPE_REAL},
    [FIELD_DISABLED] = {"disabled", TYPE_BOOLEAN},
    [FIELD_VERSIONS] = {"versions", TYPE_INTEGER},
    [FIELD_PREVIOUS] = {"previous", TYPE_INTEGER},
    [FIELD_CANARY] = {"canary", TYPE_INTEGER},
    [FIELD_RUNNING] = {"running", TYPE_INTEGER},
    [FIELD_WAITING] = {"waiting", TYPE_INTEGER},
    [FIELD_RATE] = {"rate", TYPE_REAL},
    [FIELD_ERRORS] = {"errors", TYPE_INTEGER},
    [FIELD_LAST_USED] = {"last_used_ms", TYPE_INTEGER},
    [FIELD_ADDED] = {"added_ms", TYPE_INTEGER},
    [FIELD_SOURCE] = {"source", TYPE_TEXT},
    [FIELD_LIVE] = {"live", TYPE_BOOLEAN},
    [FIELD_COPIES] = {"copies", TYPE_INTEGER},
    [FIELD_LAST_READ] = {"last_read_ms", TYPE_REAL},
    [FIELD_TASK] = {"task", TYPE_TEXT},
};

static double unless_zero(double value)
{
    return value != 0 ? value : -1;
}

/* What the field sorts by, and its value too unless it is text. */
static double number_of(const struct entry *entry, enum field field)
{
    const struct adapter_row *row = entry->row;
    const struct placement *placement = &entry->placement;
    /* clang-format off */
    switch (field) {
    case FIELD_VERSION:   return row->number;
    case FIELD_RANK:      return row->content->rank;
    case FIELD_TASK:      return row->content->head.task;
    case FIELD_BYTES:     return (double)row->content->size_bytes;
    case FIELD_TIER:      return placement->tier;
    case FIELD_PINNED:    return row->pinned;
    case FIELD_REQUESTS:  return (double)entry->usage.requests;
    case FIELD_LAST_SWAP: return (double)placement->last_swap_us / 1000;
    case FIELD_LAST_READ: return (double)placement->last_read_us / 1000;
    case FIELD_STATE:     return STATE_COUNT - placement_state(placement);
    case FIELD_PROGRESS:  return placement->progress;
    case FIELD_DISABLED:  return row->disabled;
    case FIELD_VERSIONS:  return row->version_count;
    case FIELD_PREVIOUS:  return unless_zero(row->previous);
    case FIELD_CANARY:    return unless_zero(row->canary);
    case FIELD_RUNNING:   return placement->running;
    case FIELD_WAITING:   return placement->waiting;
    case FIELD_RATE:      return entry->rate;
    case FIELD_ERRORS:    return (double)entry->usage.errors;
    case FIELD_LAST_USED: return unless_zero((double)entry->usage.last_used_ms);
    case FIELD_ADDED:     return (double)row->added_ms;
    case FIELD_LIVE:      return row->live != 0;
    case FIELD_COPIES:    return __builtin_popcountll(placement_holders(placement));
    default:              return 0;
    }
    /* clang-format on */
}

/* Rows are written as text, because building and dumping 10,000 objects takes several times as
 * long. Only what users wrote needs jansson's escaping. */
static void append_user_text(struct buffer *out, const char *text)
{
    json_t *value = json_text(text);
    json_append(out, value);
    json_decref(value);
}

static void append_word(struct buffer *out, const char *word)
{
    buffer_append_byte(out, '"');
    buffer_append_text(out, word);
    buffer_append_byte(out, '"');
}

static void append_text(struct buffer *out, const struct entry *entry, enum field field)
{
    const struct placement *placement = &entry->placement;
    if (field == FIELD_NAME || field == FIELD_SOURCE)
        append_user_text(out, field == FIELD_NAME ? entry->row->name : entry->row->source);
    else if (field == FIELD_DIGEST)
        append_word(out, digest_text(&entry->row->content->digest).text);
    else if (field == FIELD_TIER)
        append_word(out, tier_names[placement->tier]);
    else if (field == FIELD_TASK)
        append_word(out, task_names[entry->row->content->head.task]);
    else if (placement->states)
        append_word(out, state_names[placement_state(placement)]);
    else
        buffer_append_text(out, "null");
}

static void append_value(struct buffer *out, const struct entry *entry, enum field field)
{
    enum field_type type = fields[field].type;
    double number = number_of(entry, field);
    if (type == TYPE_TEXT)
        append_text(out, entry, field);
    else if (number < 0)
        buffer_append_text(out, "null");
    else if (type == TYPE_BOOLEAN)
        buffer_append_text(out, number > 0 ? "true" : "false");
    else if (type == TYPE_REAL)
        buffer_printf(out, "%.3f", number);
    else
        buffer_printf(out, "%lld", (long long)number);
}

static bool find_field(const char *key, size_t length, const char *argument, enum field *out,
                       struct error *err)
{
    for (*out = 0; *out < FIELD_COUNT; ++*out)
        if (strlen(fields[*out].key) == length && memcmp(fields[*out].key, key, length) == 0)
            return true;
    return fail_field(err, argument, "an adapter has no field '%.*s'", (int)MIN(length, 80), key);
}

/* ---- The filter: words that must all match, whatever their case */

static char *fold_case(const char *text)
{
    utf8proc_uint8_t *folded = NULL;
    utf8proc_map((const utf8proc_uint8_t *)text, 0, &folded,
                 UTF8PROC_NULLTERM | UTF8PROC_CASEFOLD | UTF8PROC_COMPOSE);
    return folded ? (char *)folded : xstrdup(text);
}

static bool is_ascii(const char *text)
{
    while (*text && !(*text & 0x80))
        text++;
    return !*text;
}

static bool contains(const char *text, const char *folded_word)
{
    if (is_ascii(text))
        return strcasestr(text, folded_word);
    char *folded = fold_case(text);
    bool found = strstr(folded, folded_word);
    free(folded);
    return found;
}

/* A start is enough, so that the filter narrows while it is being typed. */
static bool starts_word(const char *word, const char *key, const char *value)
{
    size_t length = strlen(key);
    return strncmp(word, key, length) == 0 &&
           strncmp(value, word + length, strlen(word + length)) == 0;
}

static bool matches_word(const struct entry *entry, const char *word)
{
    for (enum adapter_state_bit state = 0; state < STATE_COUNT; state++)
        if (placement_is(&entry->placement, state) &&
            starts_word(word, "state:", state_names[state]))
            return true;
    return starts_word(word, "tier:", tier_names[entry->placement.tier]) ||
           starts_word(word, "task:", task_names[entry->row->content->head.task]) ||
           contains(entry->row->name, word);
}

/* ---- The query */

struct query {
    const char *glob;
    const char *locate;
    char *words; /* each followed by a NUL */
    size_t words_bytes;
    enum field sort;
    bool reverse;
    bool follow;
    bool bare; /* the rows alone */
    uint32_t offset, limit;
    uint32_t shown; /* 1 << enum field */
};

static bool read_fields(const char *keys, uint32_t *shown, struct error *err)
{
    *shown = *keys ? 0 : UINT32_MAX;
    for (; *keys; keys += *keys == ',') {
        size_t length = strcspn(keys, ",");
        enum field field;
        if (!find_field(keys, length, "fields", &field, err))
            return false;
        *shown |= 1u << field;
        keys += length;
    }
    return true;
}

static bool read_query(const json_t *arguments, struct query *query, struct error *err)
{
    const char *filter = "", *sort = "name", *keys = "";
    *query = (struct query){.limit = UINT32_MAX};
    if (!json_read_string(arguments, "glob", &query->glob, err) ||
        !json_read_string(arguments, "locate", &query->locate, err) ||
        !json_read_string(arguments, "filter", &filter, err) ||
        !json_read_string(arguments, "sort", &sort, err) ||
        !json_read_string(arguments, "fields", &keys, err) ||
        !json_read_bool(arguments, "reverse", &query->reverse, err) ||
        !json_read_bool(arguments, "bare", &query->bare, err) ||
        !json_read_bool(arguments, "follow", &query->follow, err) ||
        !json_read_count(arguments, "offset", 0, UINT32_MAX, &query->offset, err) ||
        !json_read_count(arguments, "limit", 0, UINT32_MAX, &query->limit, err) ||
        !find_field(sort, strlen(sort), "sort", &query->sort, err) ||
        !read_fields(keys, &query->shown, err))
        return false;
    query->words = fold_case(filter);
    query->words_bytes = strlen(query->words);
    for (char *space = query->words; (space = strchr(space, ' '));)
        *space++ = '\0';
    return true;
}

static bool matches(const struct query *query, const struct entry *entry)
{
    for (size_t at = 0; at < query->words_bytes; at += strlen(query->words + at) + 1)
        if (!matches_word(entry, query->words + at))
            return false;
    return true;
}

/* ---- The order. Only the page is sorted, and only its rows are described in full. */

struct match {
    const struct adapter_row *row; /* in a list by name, so its address sorts as its name does */
    double key;
    double rate;
};

struct listing {
    struct query query;
    const struct adapter_list *list;
    struct survey survey;
    struct match *matches;
    size_t count;
    uint64_t total, in_tier[TIER_COUNT]; /* of those that fit the glob */
};

static int compare_numbers(double a, double b)
{
    return (a > b) - (a < b);
}

static int compare_field(const struct match *a, const struct match *b, enum field field)
{
    if (field == FIELD_NAME)
        return (a->row > b->row) - (a->row < b->row);
    if (field == FIELD_SOURCE)
        return strcmp(a->row->source, b->row->source);
    if (field == FIELD_DIGEST)
        return memcmp(&a->row->content->digest, &b->row->content->digest, sizeof(struct digest));
    return compare_numbers(a->key, b->key);
}

/* Ties go to the busier, then by name, in either direction. */
static int compare_matches(const void *left, const void *right, void *context)
{
    const struct query *query = context;
    const struct match *a = left, *b = right;
    int order =
        query->reverse ? compare_field(b, a, query->sort) : compare_field(a, b, query->sort);
    if (!order)
        order = compare_numbers(b->rate, a->rate);
    return order ? order : compare_field(a, b, FIELD_NAME);
}

static void trade_places(struct match *a, struct match *b)
{
    struct match kept = *a;
    *a = *b;
    *b = kept;
}

/* Quickselect: moves those of [from, to) that sort first in front of `border`. The pivot is random
 * so that no catalog is slow each time. */
static void split_at(struct listing *listing, size_t from, size_t border, size_t to)
{
    struct match *all = listing->matches;
    while (from < border && border < to) {
        trade_places(&all[from + (size_t)random() % (to - from)], &all[to - 1]);
        size_t pivot = from;
        for (size_t i = from; i < to - 1; i++)
            if (compare_matches(&all[i], &all[to - 1], &listing->query) < 0)
                trade_places(&all[i], &all[pivot++]);
        trade_places(&all[pivot], &all[to - 1]);
        if (pivot < border)
            from = pivot + 1;
        else
            to = pivot;
    }
}

static void sort_page(struct listing *listing, size_t first, size_t end)
{
    if (listing->query.sort == FIELD_NAME && !listing->query.reverse)
        return;
    split_at(listing, 0, end, listing->count);
    split_at(listing, 0, first, end);
    qsort_r(listing->matches + first, end - first, sizeof *listing->matches, compare_matches,
            &listing->query);
}

/* ---- The answer */

/* These take a lock, so they are read only for the rows shown, unless they give the order. */
static bool is_from_history(enum field field)
{
    return field == FIELD_REQUESTS || field == FIELD_ERRORS || field == FIELD_LAST_USED ||
           field == FIELD_LAST_SWAP || field == FIELD_LAST_READ;
}

static struct entry describe(const struct survey *survey, const struct adapter_row *row,
                             double rate)
{
    return (struct entry){row, survey_place(survey, row),
                          history_usage(survey->tiers->history, row->name, 0), rate};
}

static void gather(struct listing *listing, struct traffic *traffic)
{
    const struct query *query = &listing->query;
    const struct adapter_list *list = listing->list;
    double *rates = traffic_rates(traffic, list);
    listing->matches = xcalloc(list->count + 1, sizeof *listing->matches);
    for (size_t i = 0; i < list->count; i++) {
        const struct adapter_row *row = &list->rows[i];
        if (!catalog_name_matches(query->glob, row->name))
            continue;
        struct entry entry = {row, survey_glance(&listing->survey, row), .rate = rates[i]};
        listing->total++;
        listing->in_tier[entry.placement.tier]++;
        if (!matches(query, &entry))
            continue;
        if (is_from_history(query->sort))
            entry = describe(&listing->survey, row, rates[i]);
        listing->matches[listing->count++] =
            (struct match){row, number_of(&entry, query->sort), rates[i]};
    }
    free(rates);
}

static void append_page(struct buffer *out, struct listing *listing)
{
    const struct query *query = &listing->query;
    size_t first = MIN(query->offset, listing->count);
    size_t end = MIN(first + query->limit, listing->count);
    sort_page(listing, first, end);
    buffer_append_byte(out, '[');
    for (size_t i = first; i < end; i++) {
        const struct match *match = &listing->matches[i];
        struct entry entry = describe(&listing->survey, match->row, match->rate);
        const char *separator = i > first ? ",{" : "{";
        for (enum field field = 0; field < FIELD_COUNT; field++) {
            if (!(query->shown & 1u << field))
                continue;
            buffer_append_text(out, separator);
            append_word(out, fields[field].key);
            buffer_append_byte(out, ':');
            append_value(out, &entry, field);
            separator = ",";
        }
        buffer_append_byte(out, '}');
    }
    buffer_append_byte(out, ']');
}

/* Of the name to locate: how many sort before it. */
static json_t *position_json(struct listing *listing)
{
    const struct match *all = listing->matches, *end = all + listing->count, *found = all;
    if (!listing->query.locate)
        return json_null();
    while (found < end && strcmp(found->row->name, listing->query.locate) != 0)
        found++;
    if (found == end)
        return json_null();
    json_int_t position = 0;
    for (const struct match *other = all; other < end; other++)
        position += compare_matches(other, found, &listing->query) < 0;
    return json_integer(position);
}

static json_t *counts_json(struct listing *listing)
{
    json_t *tiers = json_object();
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        json_put_count(tiers, tier_names[tier], listing->in_tier[tier]);
    return json_pack("{s:I, s:o, s:I, s:o}", "total", (json_int_t)listing->total, "tiers", tiers,
                     "matched", (json_int_t)listing->count, "position", position_json(listing));
}

/* Moves the offset so that the page has the located row or, without one, is not past the end. */
static void follow_position(struct query *query, const json_t *position, size_t count)
{
    size_t index =
        position ? (size_t)json_integer_value(position) : MIN(query->offset, MAX(count, 1) - 1);
    if (index < query->offset || index - query->offset >= query->limit)
        query->offset = index - MIN(index, query->limit / 2);
}

json_t *answer_adapters(const struct call *call, struct error *err)
{
    struct listing listing = {0};
    struct query *query = &listing.query;
    if (!read_query(call->arguments, query, err))
        return NULL;
    listing.list = catalog_share_list(call->admin->catalog);
    listing.survey = survey_take(&call->admin->tiers);
    gather(&listing, control_traffic(call->admin->control));

    json_t *counts = counts_json(&listing);
    if (query->follow)
        follow_position(query, json_field(counts, "position"), listing.count);
    json_put_count(counts, "offset", query->offset);
    if (!query->bare) {
        json_append(call->reply, counts);
        buffer_truncate(call->reply, call->reply->length - 1); /* One more member follows. */
        buffer_append_text(call->reply, ",\"adapters\":");
    }
    append_page(call->reply, &listing);
    buffer_append_text(call->reply, query->bare ? "" : "}");
    json_decref(counts);
    free(listing.matches);
    free(query->words);
    survey_free(&listing.survey);
    shared_list_release(listing.list);
    return json_null();
}
