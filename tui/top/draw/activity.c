/* activity.c - the panels between memory and the list: graphs, swaps, waits and histograms. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tui/top/draw/parts.h"
#include "tui/top/sources.h"
#include "tui/top/views/rows.h"

#define SWAP_FIGURES_WIDTH 38
#define FIGURE_WIDTH 8

/* ---- Graphs */

void draw_graphs(struct canvas *canvas, const struct console *console, const struct layout *layout)
{
    static const struct {
        const char *key, *title;
        unsigned style;
    } graphs[] = {
        {"tokens_per_s", "Tokens/s", HUE_KEY},
        {"first_token_p99_ms", "First token p99, ms", PLAIN},
        {"waiting", "Waiting", HUE_WAITING},
    };
    struct area rest = layout->graphs;
    draw_panel(canvas, rest);
    for (int i = 0, left = COUNT_OF(graphs); left > 0; i++, left--) {
        struct area area = rest;
        if (left > 1)
            rest = split_panel(canvas, &area, (area.width + 3) / left - 3);
        const json_t *values = console_reply(console, SOURCE_TRENDS, graphs[i].key);
        struct pen title = pen_at(canvas, area, -1);
        pen_title(&title, BOLD, graphs[i].title);
        if (i == 0)
            pen_title(&(struct pen){canvas, title.x - 1, title.y, title.end}, PLAIN,
                      short_print("last %d s", WINDOW_S).text);
        if (largest_of(values) > 0)
            pen_title_last(
                &title, PLAIN,
                short_print("max %s", count_text(llround(largest_of(values))).text).text);
        draw_bars(canvas, area, graphs[i].style, values);
    }
}

/* ---- Swaps */

static long long loads_in(const struct console *console, const char *stage)
{
    const json_t *loads = console_reply(console, SOURCE_SWAPS, "loading");
    long long count = 0;
    for (size_t i = 0; i < json_array_size(loads); i++)
        count += text_is(json_array_get(loads, i), "stage", stage);
    return count;
}

static void pen_stage_cells(struct pen *pen, unsigned style, const char *const cells[5])
{
    static const int widths[] = {11, 5, 6, FIGURE_WIDTH, FIGURE_WIDTH};
    for (size_t i = 0; i < COUNT_OF(widths); i++)
        pen_cell(pen, widths[i], i ? FIT_NUMBER : FIT_NAME, style, cells[i]);
    pen->x += 2;
}

/* A daemon younger than the window has had less time to swap in. */
static double swaps_per_s(const struct console *console, const json_t *summary)
{
    const json_t *status = console->replies[SOURCE_STATUS];
    double up_s = (number_at(status, "time_ms") - number_at(status, "started_ms")) / 1000;
    return number_at(summary, "count") / fmin(fmax(up_s, 1), WINDOW_S);
}

static void draw_stage(struct pen pen, const struct console *console, const char *stage)
{
    const json_t *summary = console_reply(console, SOURCE_SWAPS, stage);
    pen_stage_cells(&pen, PLAIN,
                    (const char *[]){brief_name(stage), count_text(loads_in(console, stage)).text,
                                     figure_text(swaps_per_s(console, summary)).text,
                                     figure_at(summary, "p50_ms").text,
                                     figure_at(summary, "p99_ms").text});
    draw_bars(pen.canvas, (struct area){pen.x, pen.y, pen.end - pen.x, 1}, HUE_KEY,
              json_field(summary, "trend_p99_ms"));
}

static void pen_fact(struct pen *pen, const char *label, const char *value)
{
    if (!pen_has_room(pen, short_print("%s %s", label, value).text))
        return;
    pen_print(pen, PLAIN, "%s ", label);
    pen_write(pen, BOLD, value);
    pen->x += pen->canvas->width > ROOMY_WIDTH ? 3 : 2;
}

static void draw_cache_facts(struct pen pen, const struct console *console)
{
    const json_t *hits =
        json_field(console_reply(console, SOURCE_STATUS, "last_minute"), "device_hits");
    const json_t *host = console_reply(console, SOURCE_STATUS, "host_cache");
    double evictions =
        recent_mean(console_reply(console, SOURCE_TRENDS, "evictions_per_s"), WINDOW_S);
    bool large = number_at(host, "size") >= 4 * GIB;
    double unit = large ? GIB : MIB;
    pen_fact(&pen, "device hits",
             hits ? short_print("%.0f%%", 100 * json_number_value(hits)).text : "-");
    pen_fact(&pen, "evictions",
             isnan(evictions) ? "-" : short_print("%s/s", figure_text(evictions).text).text);
    pen_fact(&pen, "host",
             short_print("%.0f/%.0f %s", number_at(host, "used") / unit,
                         number_at(host, "size") / unit, large ? "GiB" : "MiB")
                 .text);
}

static void draw_swaps(struct canvas *canvas, const struct console *console, struct area area)
{
    struct pen pen = pen_at(canvas, area, -1);
    pen_title(&pen, BOLD, short_print("Swaps, last %d s", WINDOW_S).text);
    pen = pen_at(canvas, area, 0);
    pen_stage_cells(&pen, FAINT, (const char *[]){"STAGE", "NOW", "/s", "P50 ms", "P99 ms"});
    pen_write(&pen, FAINT, "P99 TREND");
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        draw_stage(pen_at(canvas, area, 1 + stage), console, stage_keys[stage]);
    draw_cache_facts(pen_at(canvas, area, 1 + STAGE_COUNT), console);
}

/* ---- Waits */

static int most_waiting_first(const void *left, const void *right)
{
    const json_t *a = *(json_t *const *)left, *b = *(json_t *const *)right;
    long long order = integer_at(b, "count") - integer_at(a, "count");
    return order ? (order > 0) - (order < 0) : strcmp(text_at(a, "cause"), text_at(b, "cause"));
}

static void pen_wait_cells(struct pen pen, unsigned style, const char *cause, const char *count,
                           const char *oldest)
{
    pen_cell(&pen, MIN(pen.end - pen.x - 14, 40), FIT_NAME, style, cause);
    pen_cell(&pen, 6, FIT_NUMBER, style, count);
    pen_cell(&pen, 8, FIT_NUMBER, style, oldest);
}

static void draw_waits(struct canvas *canvas, const struct console *console, struct area area)
{
    const json_t *requests = console_reply(console, SOURCE_STATUS, "requests");
    struct pen title = pen_at(canvas, area, -1);
    pen_title(&title, BOLD,
              short_print("Requests: %s running, %s waiting",
                          count_text(integer_at(requests, "running")).text,
                          count_text(integer_at(requests, "waiting")).text)
                  .text);

    const json_t *waits = console_reply(console, SOURCE_STATUS, "waits");
    size_t count = json_array_size(waits);
    json_t **sorted = xcalloc(count + 1, sizeof *sorted);
    for (size_t i = 0; i < count; i++)
        sorted[i] = json_array_get(waits, i);
    qsort(sorted, count, sizeof *sorted, most_waiting_first);
    int line = 0;
    /* The heading is left out if it would take the line of a cause. */
    if (area.height > 1 && (int)count < area.height)
        pen_wait_cells(pen_at(canvas, area, line++), FAINT, "WAITING FOR", "COUNT", "OLDEST");
    if (!count)
        pen_wait_cells(pen_at(canvas, area, line), FAINT, "nothing waits", "", "");
    for (size_t i = 0; i < count && line < area.height; i++)
        pen_wait_cells(pen_at(canvas, area, line++), HUE_WAITING,
                       brief_name(text_at(sorted[i], "cause")),
                       count_text(integer_at(sorted[i], "count")).text,
                       duration_at(sorted[i], "oldest_ms").text);
    free(sorted);
}

void draw_summary(struct canvas *canvas, const struct console *console, const struct layout *layout)
{
    struct area swaps = layout->summary, waits = swaps;
    draw_panel(canvas, swaps);
    if (swaps.height > 1) {
        int width = canvas->width < ROOMY_WIDTH ? SWAP_FIGURES_WIDTH : swaps.width * 9 / 16;
        waits = split_panel(canvas, &swaps, width);
        draw_swaps(canvas, console, swaps);
    }
    draw_waits(canvas, console, waits);
}

/* ---- Histograms. When there are more buckets than lines, the fastest share the first. */

static void draw_buckets(struct canvas *canvas, struct area area, const json_t *buckets)
{
    int count = (int)json_array_size(buckets), first = 0;
    while (first < count && !integer_at(json_array_get(buckets, first), "count"))
        first++;
    first = MAX(first, count - area.height);
    double faster = 0, largest = 1;
    for (int i = 0; i < count; i++) {
        double samples = number_at(json_array_get(buckets, i), "count");
        faster += i <= first ? samples : 0;
        largest = fmax(largest, fmax(samples, faster));
    }
    for (int i = first; i < count; i++) {
        const json_t *bucket = json_array_get(buckets, i);
        double samples = i == first ? faster : number_at(bucket, "count");
        struct pen pen = pen_at(canvas, area, i - first);
        pen_write(&pen, FAINT, "to");
        pen_cell(&pen, FIGURE_WIDTH, FIT_NUMBER, PLAIN, duration_at(bucket, "le_ms").text);
        pen_cell(&pen, 7, FIT_NUMBER, samples ? PLAIN : FAINT, count_text(llround(samples)).text);
        pen.x++;
        pen_repeat(&pen, (int)ceil(samples / largest * (pen.end - pen.x)), HUE_KEY,
                   canvas->ascii ? "#" : "■");
    }
}

static void draw_histogram(struct canvas *canvas, const struct console *console, struct area area,
                           const char *stage)
{
    const json_t *summary = console_reply(console, SOURCE_SWAPS, stage);
    struct pen pen = pen_at(canvas, area, -1);
    pen_title(&pen, BOLD, brief_name(stage));
    pen_title_last(
        &pen, PLAIN,
        short_print("%s in %d s", count_text(integer_at(summary, "count")).text, WINDOW_S).text);
    pen = pen_at(canvas, area, 0);
    pen_fact(&pen, "p50", duration_at(summary, "p50_ms").text);
    pen_fact(&pen, "p99", duration_at(summary, "p99_ms").text);
    pen_fact(&pen, "max", duration_at(summary, "max_ms").text);
    area.y++;
    area.height--;
    draw_buckets(canvas, area, json_field(summary, "histogram"));
}

void draw_histograms(struct canvas *canvas, const struct console *console,
                     const struct layout *layout)
{
    struct area left = layout->summary;
    draw_panel(canvas, left);
    struct area right = split_panel(canvas, &left, (left.width - 3) / 2);
    draw_histogram(canvas, console, left, stage_keys[0]);
    draw_histogram(canvas, console, right, stage_keys[1]);
}
