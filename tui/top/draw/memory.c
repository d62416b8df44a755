/* memory.c - where each device's memory goes: its bar, the pool's ruler and the legend. */
#include <math.h>

#include "base/memory.h"
#include "tui/top/draw/parts.h"

#define DEVICE_LABEL_GAP 2
#define WIDEST_DEVICE_NAME 12

enum use {
    USE_WEIGHTS,
    USE_WORKSPACE,
    USE_ADAPTERS, /* the pool is this and what follows */
    USE_KV,
    USE_CACHED,
    USE_FREE,
    USE_COUNT,
};

static const struct {
    const char *key, *name, *glyph, *letter;
    unsigned style;
} uses[] = {
    [USE_WEIGHTS] = {"weights", "weights", "█", "W", HUE_WEIGHTS},
    [USE_WORKSPACE] = {"workspace", "workspace", "▚", "w", HUE_WORKSPACE},
    [USE_ADAPTERS] = {"adapters", "adapters", "▓", "A", HUE_ADAPTERS},
    [USE_KV] = {"kv", "KV", "▒", "K", HUE_KV},
    [USE_CACHED] = {"cached", "cached", "░", "c", HUE_CACHED},
    [USE_FREE] = {"free", "free", "·", ".", FAINT},
};

struct meter {
    double bytes[USE_COUNT];
    double total, pool;
    double fraction, ceiling;
    bool previewing;
    double unit_bytes; /* all its figures are in one unit, so that they add up at a glance */
    const char *unit;
    int edges[USE_COUNT + 1]; /* where each use starts on the bar */
};

/* Edges are rounded sums, so the cells add up. A use that is not zero then takes at least one. */
static void place_edges(struct meter *meter, int width)
{
    double sum = 0;
    for (enum use use = 0; use < USE_COUNT && meter->total > 0; use++) {
        sum += meter->bytes[use];
        meter->edges[use + 1] = MAX((int)lround(sum / meter->total * width),
                                    meter->edges[use] + (meter->bytes[use] > 0));
    }
    meter->edges[USE_COUNT] = MIN(meter->edges[USE_COUNT], width);
    for (int use = USE_COUNT - 1; use > 0; use--)
        meter->edges[use] = MIN(meter->edges[use], meter->edges[use + 1] - (meter->bytes[use] > 0));
}

static struct meter read_meter(const struct console *console, const json_t *device, int width)
{
    struct meter meter = {
        .fraction = number_at(console->replies[SOURCE_STATUS], "adapter_memory_fraction"),
        .ceiling = number_at(device, "adapter_ceiling"),
    };
    for (enum use use = 0; use < USE_COUNT; use++) {
        meter.bytes[use] = fmax(number_at(json_field(device, "memory"), uses[use].key), 0);
        meter.total += meter.bytes[use];
        meter.pool += use >= USE_ADAPTERS ? meter.bytes[use] : 0;
    }
    double proposed;
    if (dialog_fraction(&console->dialog, &proposed) && proposed != meter.fraction) {
        meter.previewing = true;
        meter.fraction = proposed;
        meter.ceiling = proposed * meter.pool;
    }
    bool large = meter.pool >= 4 * GIB;
    meter.unit_bytes = large ? GIB : MIB;
    meter.unit = large ? "GiB" : "MiB";
    place_edges(&meter, width);
    return meter;
}

static struct short_text amount(const struct meter *meter, double bytes)
{
    return figure_text(bytes / meter->unit_bytes);
}

static const char *glyph_of(const struct canvas *canvas, enum use use)
{
    return canvas->ascii ? uses[use].letter : uses[use].glyph;
}

static unsigned ceiling_style(const struct meter *meter)
{
    return meter->previewing ? HUE_WAITING | BOLD : HUE_ADAPTERS;
}

static int tick_of(const struct meter *meter)
{
    int start = meter->edges[USE_ADAPTERS], cells = meter->edges[USE_COUNT] - 1 - start;
    return start + (int)lround(meter->pool > 0 ? fmin(meter->ceiling / meter->pool, 1) * cells : 0);
}

/* Without a ruler, the tick is in the bar, and takes a cell that the meter has left for it. */
static void draw_bar(struct pen pen, const struct meter *meter, bool with_tick)
{
    for (enum use use = 0; use < USE_COUNT; use++)
        for (int at = meter->edges[use]; at < meter->edges[use + 1]; at++) {
            if (with_tick && at == tick_of(meter))
                pen_write(&pen, ceiling_style(meter) | BOLD, "│");
            pen_write(&pen, uses[use].style, glyph_of(pen.canvas, use));
        }
}

/* Writes the label in the first stretch of the ruler that has room. In the stretch before the pool
 * it is right-aligned, to touch the pool. */
static void label_ruler(struct pen *stretches[3], const struct pen *before_pool, unsigned style,
                        const char *text)
{
    for (int i = 0; i < 3; i++) {
        struct pen *pen = stretches[i];
        if (canvas_measure(pen->canvas, text) + 3 > pen->end - pen->x)
            continue;
        if (pen == before_pool)
            pen_title_last(pen, style, text);
        else
            pen_title(pen, style, text);
        pen->x += pen != before_pool;
        return;
    }
}

static void draw_ruler(struct pen pen, const struct meter *meter)
{
    int start = pen.x + meter->edges[USE_ADAPTERS], tick = pen.x + tick_of(meter);
    struct pen outside = {pen.canvas, pen.x, pen.y, start};
    struct pen below = {pen.canvas, start + 2, pen.y, tick};
    struct pen above = {pen.canvas, tick + 2, pen.y, pen.end - 1};
    pen.x = start;
    pen_write(&pen, FAINT, "└");
    pen_repeat(&pen, pen.end - pen.x - 1, FAINT, "─");
    pen_write(&pen, FAINT, "┘");
    pen.x = tick;
    pen_write(&pen, ceiling_style(meter) | BOLD, "┴");
    label_ruler((struct pen *[]){&above, &below, &outside}, &outside, ceiling_style(meter),
                short_print("adapter ceiling %s (%.2f)", amount(meter, meter->ceiling).text,
                            meter->fraction)
                    .text);
    label_ruler((struct pen *[]){&below, &above, &outside}, &outside, PLAIN,
                short_print("pool %s", amount(meter, meter->pool).text).text);
}

static void draw_legend(struct canvas *canvas, struct area area, const struct meter *meter)
{
    bool roomy = canvas->width >= ROOMY_WIDTH;
    bool spaced = roomy || area.height > 1;
    unsigned swatch = canvas->ascii && !spaced ? REVERSE : PLAIN; /* or it reads "Wweights" */
    int per_line = USE_COUNT / area.height;
    struct pen pen = pen_at(canvas, area, 0);
    for (enum use use = 0; use < USE_COUNT; use++) {
        if (area.height > 1) {
            pen = pen_at(canvas, area, (int)use / per_line);
            pen.x += (int)use % per_line * area.width / per_line;
        }
        pen_write(&pen, uses[use].style | swatch, glyph_of(canvas, use));
        pen_print(&pen, PLAIN, "%s%s ", spaced ? " " : "", uses[use].name);
        pen_write(&pen, BOLD, amount(meter, meter->bytes[use]).text);
        pen.x += roomy ? 3 : 1;
    }
}

/* Versions that no name points to stay in memory until their room is wanted. */
static void draw_no_role(struct pen *pen, const struct console *console, const json_t *device)
{
    long long on_device = integer_at(device, "no_role");
    long long on_host = integer_at(console_reply(console, SOURCE_STATUS, "host_cache"), "no_role");
    if (!on_device && !on_host)
        return;
    pen_title(pen, PLAIN,
              short_print("no role %s, host %s", size_text(on_device).text, size_text(on_host).text)
                  .text);
    pen->x--;
}

/* What each group has of KV and cached together, where there are several. */
static void draw_cache_groups(struct pen *pen, const json_t *device, const struct meter *meter)
{
    const json_t *groups = json_field(device, "cache_groups"), *group;
    if (json_array_size(groups) < 2)
        return;
    struct short_text text = {0};
    size_t i;
    json_array_foreach (groups, i, group)
        text = short_print("%s%s%s %s", text.text, i ? ", " : "", text_at(group, "group"),
                           amount(meter, number_at(group, "kv") + number_at(group, "cached")).text);
    pen_title(pen, PLAIN, text.text);
    pen->x--;
}

static void draw_title(struct pen pen, const struct console *console, const json_t *device,
                       const struct meter *meter, bool has_ruler)
{
    if (has_ruler)
        pen_title_last(
            &pen, PLAIN,
            short_print("%s %s planned", amount(meter, meter->total).text, meter->unit).text);
    else
        pen_title_last(&pen, ceiling_style(meter),
                       short_print("adapter ceiling %s %s (%.2f)",
                                   amount(meter, meter->ceiling).text, meter->unit, meter->fraction)
                           .text);
    pen_title(&pen, BOLD, text_at(device, "name"));
    pen.x--;
    if (text_is(device, "state", "ready")) {
        draw_cache_groups(&pen, device, meter);
        draw_no_role(&pen, console, device);
    }
    if (!text_is(device, "state", "ready"))
        pen_title(&pen, HUE_FAILED | BOLD, short_print("! %s", text_at(device, "state")).text);
    /* A CPU's description only says why no GPU is used, so it is not shown. */
    else if (strncmp(text_at(device, "name"), "cpu", 3) != 0)
        pen_title(&pen, PLAIN, text_at(device, "description"));
}

static int label_width(const json_t *devices)
{
    size_t widest = 0;
    for (size_t i = 0; i < json_array_size(devices); i++)
        widest = MAX(widest, strlen(text_at(json_array_get(devices, i), "name")));
    return (int)MIN(widest, WIDEST_DEVICE_NAME) + DEVICE_LABEL_GAP;
}

void draw_memory(struct canvas *canvas, const struct console *console, const struct layout *layout)
{
    const json_t *devices = console_reply(console, SOURCE_STATUS, "devices");
    int count = (int)json_array_size(devices), selected = MIN((int)console->device, count - 1);
    int first = MAX(selected - layout->bars + 1, 0), line = 0;
    struct pen title = draw_panel(canvas, layout->memory);
    for (int i = first; i < MIN(first + layout->bars, count); i++) {
        const json_t *device = json_array_get(devices, i);
        struct pen pen = pen_at(canvas, layout->memory, line++);
        if (count > 1) {
            pen_write(&pen, BOLD, i == selected ? ">" : " ");
            pen_cell(&pen, label_width(devices), FIT_NAME,
                     text_is(device, "state", "ready") ? PLAIN : HUE_FAILED,
                     text_at(device, "name"));
        }
        bool with_tick = i != selected || !layout->ruler_lines;
        struct meter meter = read_meter(console, device, pen.end - pen.x - with_tick);
        draw_bar(pen, &meter, with_tick);
        if (i != selected)
            continue;
        draw_title(title, console, device, &meter, layout->ruler_lines);
        pen.y++;
        if (layout->ruler_lines)
            draw_ruler(pen, &meter);
        struct area legend = layout->memory;
        legend.y += line + layout->ruler_lines;
        legend.height = layout->legend_lines;
        draw_legend(canvas, legend, &meter);
        line += layout->ruler_lines + layout->legend_lines;
    }
}
