#include "tui/top/draw/layout.h"

#include "base/size.h"

#define HEADER_LINES 2
#define ROOMY_HEIGHT 30
#define SHORT_HEIGHT 22
#define GRAPHS_HEIGHT 36
#define WHOLE_CAUSES_WIDTH 140

bool layout_fits(int width, int height)
{
    return width >= SMALLEST_WIDTH && height >= SMALLEST_HEIGHT;
}

/* The next panel down, after the line for its title. */
static struct area stack(int *y, int width, int height)
{
    struct area area = {2, *y + 1, width - 4, height};
    *y += height ? height + 1 : 0;
    return area;
}

static int summary_height(enum view view, int width, int height)
{
    if (view == VIEW_SWAPS)
        return height < SHORT_HEIGHT ? 1 : MIN(height / 4, 12);
    if (view != VIEW_OVERVIEW)
        return 0;
    return height < SHORT_HEIGHT || width < NARROW_WIDTH ? 1 : 4;
}

/* The height of the Why panel. In the Events view, it is that of the panel which shows the selected
 * cause in full on a narrow terminal. */
static int explanation_height(enum view view, int width, int height)
{
    if (view == VIEW_EVENTS)
        return height >= SHORT_HEIGHT && width < WHOLE_CAUSES_WIDTH ? 2 : 0;
    return height >= ROOMY_HEIGHT && view != VIEW_TENANTS ? MIN(height / 12, 5) : 0;
}

struct layout layout_of(const struct console *console)
{
    int width = console->width, height = console->height;
    int devices = (int)json_array_size(console_reply(console, SOURCE_STATUS, "devices"));
    bool roomy = height >= ROOMY_HEIGHT;
    bool has_graphs =
        console->view == VIEW_OVERVIEW && width >= ROOMY_WIDTH && height >= GRAPHS_HEIGHT;
    struct layout layout = {
        .bars = MAX(MIN(devices, (height - 12) / 3), 1),
        .ruler_lines = roomy,
        .legend_lines = width < NARROW_WIDTH ? 2 : 1,
        .bottom = height - 3 - roomy,
        .import = {1, height - 3, width - 2, roomy},
        .message = {1, height - 2, width - 2, 1},
        .keys = {1, height - 1, width - 2, 1},
    };
    int why_height = explanation_height(console->view, width, height);
    int why_y = layout.bottom - (why_height ? why_height + 1 : 0);

    int y = HEADER_LINES;
    layout.memory = stack(&y, width, layout.bars + layout.ruler_lines + layout.legend_lines);
    layout.graphs = stack(&y, width, has_graphs ? MIN(height / 9, 7) : 0);
    layout.summary = stack(&y, width, summary_height(console->view, width, height));
    layout.list = stack(&y, width, why_y - y - 1);
    layout.why = stack(&y, width, why_height);
    return layout;
}
